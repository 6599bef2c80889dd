//! A trainer whose samples differ, or whose workers fail, stays its own trouble.

use crate::scenario::{Dataset, Fault, MILLISECOND, Micros, SECOND, Scenario, Script};
use crate::world::run;

const SAMPLES: u32 = 4096;

fn sweep(trainers: usize, passes: usize) -> Scenario {
    let dataset = Dataset { len: SAMPLES, bytes: 1_000, cost: 500, ..Dataset::default() };
    let script = |place| Script {
        workers: 1,
        ..Script::plain(place as Micros * 20 * MILLISECOND, 32, 4 * MILLISECOND, passes)
    };
    Scenario {
        is_audited: true,
        ..Scenario::calm(dataset, 2048, (0..trainers).map(script).collect())
    }
}

#[test]
fn a_difference_in_one_sample_of_ten_is_not_admitted() {
    let mut scenario = sweep(3, 1);
    scenario.dataset.len = 512;
    scenario.trainers[2].differs_from = Some(0);
    let escapes = |seed: &u64| {
        let report = run(&Scenario { seed: *seed, ..scenario.clone() });
        report.trainers.iter().any(|record| !record.wrong_rows.is_empty())
    };
    // Once in 848 runs is expected. Five would come about once in a thousand tries of this test.
    assert!((0..600).filter(escapes).count() < 5);
    let dismissed: Vec<_> = run(&scenario).trainers.iter().map(|r| r.dismissed.is_some()).collect();
    assert_eq!(dismissed, [false, false, true]);
}

#[test]
fn a_difference_that_begins_later_ends_the_sharing() {
    for seed in 0..10 {
        let mut scenario = Scenario { seed, ..sweep(3, 12) };
        scenario.trainers[1].differs_from = Some(SECOND);
        let report = run(&scenario);
        let ended = report.trainers[1].dismissed.expect("the difference was never found");
        for innocent in [&report.trainers[0], &report.trainers[2]] {
            assert!(innocent.finished.is_some(), "the wrong trainer was sent away");
            assert!(innocent.wrong_rows.iter().all(|time| *time <= ended + 50 * MILLISECOND));
        }
    }
}

#[test]
fn later_checks_add_at_most_two_per_cent_whatever_the_number_of_jobs() {
    for trainers in [2, 8, 24] {
        let report = run(&sweep(trainers, 4));
        let later = report.checked - 64 * (trainers as u64 - 1);
        assert!((report.prepared / 200..=report.prepared / 50).contains(&later), "{later} rows");
    }
}

#[test]
fn a_neighbour_whose_workers_fail_costs_no_sample() {
    let scenario =
        Scenario { faults: vec![(200 * MILLISECOND, Fault::BreakWorkers(1))], ..sweep(3, 2) };
    let report = run(&scenario);
    for healthy in [&report.trainers[0], &report.trainers[2]] {
        assert!(healthy.passes.iter().map(Vec::len).eq([SAMPLES as usize; 2]));
    }
}
