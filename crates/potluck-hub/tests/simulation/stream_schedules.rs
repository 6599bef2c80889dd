//! Random scenarios of finite streams, full of faults.

use std::ops::Range;

use potluck_hub::protocol::Collation;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::scenario::{Dataset, Fault, MILLISECOND, Micros, Order, SECOND, Scenario, Script};
use crate::schedules::{check_seeds, fault, one_of};
use crate::world::run;

fn script(rng: &mut SmallRng, workers: u32, len: u32, span: Micros) -> Script {
    let (batch_size, passes) = (one_of(rng, &[3, 7, 16, 16, 32, 100]), rng.random_range(1..=3));
    let batches = len as usize / batch_size + 2;
    let start = if rng.random_bool(0.6) { 0 } else { rng.random_range(0..span) };
    let step = one_of(rng, &[0, 0, 100, 1_000, 5_000]) * batch_size as Micros;
    Script {
        workers: if rng.random_bool(0.9) { workers } else { workers + 1 },
        depth: rng.random_range(1..=4),
        jitter: one_of(rng, &[0, step]),
        collation: one_of(rng, &[Collation::Rows, Collation::Separate]),
        rebuilds: rng.random_bool(0.1),
        rests: rng.random(),
        shuffle_seed: rng.random_bool(0.1).into(),
        drops_last: rng.random_bool(0.3),
        slowness: one_of(rng, &[1, 1, 1, 5]),
        alone_from: rng.random_bool(0.1).then(|| rng.random_range(0..=len / workers).into()),
        passes: (0..passes)
            .map(|_| rng.random_bool(0.3).then(|| rng.random_range(1..batches)))
            .collect(),
        ..Script::plain(start, batch_size, step, 0)
    }
}

fn stream_fault(rng: &mut SmallRng, trainers: usize) -> Fault {
    match fault(rng, trainers) {
        // A pass over a stream cannot move, and losing the hub is what its protocol must survive.
        Fault::Outdate(_) | Fault::NeedOwnProcess(_) => Fault::KillHub,
        Fault::KillWorker(..) if rng.random() => Fault::KillHub,
        Fault::StopTrainer(trainer, Some(time)) if rng.random() => {
            Fault::StopTrainerAlone(trainer, time)
        }
        // Only its own worker can make a lane's batch, so a job has to wait for it.
        Fault::StopWorker(trainer, worker, None) => {
            Fault::StopWorker(trainer, worker, Some(5 * SECOND))
        }
        fault => fault,
    }
}

fn scenario(seed: u64) -> Scenario {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let (workers, lane_rows) = (rng.random_range(1..=3), one_of(rng, &[3, 96, 224, 448, 448, 800]));
    let len = workers * lane_rows + one_of(rng, &[0, 0, 1, 20]) - one_of(rng, &[0, 0, 2]);
    let dataset = Dataset {
        len,
        slow: (0..rng.random_range(0..3)).map(|_| rng.random_range(0..len)).collect(),
        bytes: one_of(rng, &[8, 1_000, 100_000]),
        ragged: rng.random(),
        cost: one_of(rng, &[100, 2_000, 8_000]),
        remembers: rng.random(),
        ..Dataset::default()
    };
    let span = u64::from(lane_rows) * (dataset.cost + MILLISECOND);
    let (trainers, faults) = (rng.random_range(2..=5), rng.random_range(0..=6));
    let scripts = (0..trainers).map(|_| script(rng, workers, len, span)).collect();
    Scenario {
        seed,
        order: Order::Stream,
        window_bytes: one_of(rng, &[0, 16, 100, 400, 400, 10_000]) * (dataset.bytes + 200),
        grown_bytes: rng.random_bool(0.2).then(|| 10_000 * (dataset.bytes + 200)),
        cpus: one_of(rng, &[1, 2, 16]),
        latency: one_of(rng, &[50, 50, 2 * MILLISECOND, 40 * MILLISECOND]),
        faults: (0..faults)
            .map(|_| (rng.random_range(0..2 * span), stream_fault(rng, trainers)))
            .collect(),
        ..Scenario::calm(dataset, 0, scripts)
    }
}

/// The most shared memory that a scenario may use. The stream's length is no part of it.
pub fn allowance(scenario: &Scenario) -> u64 {
    let row = scenario.dataset.bytes.next_multiple_of(64);
    let batch = scenario.trainers.iter().map(|script| script.batch_size as u64).max().unwrap_or(0);
    // A batch may hold a block of another size at each of its ends. Besides those that are asked
    // for, a lane may have one that it has made ahead, and one for its step.
    let each = |script: &Script| {
        u64::from(script.workers) * ((script.depth + 2) * script.batch_size) as u64
            + u64::from(script.workers) * 2 * batch
    };
    let window = scenario.grown_bytes.unwrap_or(scenario.window_bytes);
    window + row * scenario.trainers.iter().map(each).sum::<u64>()
}

fn check(seeds: Range<u64>) {
    check_seeds(seeds, scenario, allowance);
}

#[test]
fn a_few_schedules_of_streams_keep_the_promises() {
    check(0..40);
}

/// Random faults hardly ever come in this order. The follower is sent a batch of the supplier's
/// rows, has to read the next one itself, and then asks a new hub for both.
#[test]
fn a_worker_does_not_read_past_a_batch_that_a_lost_hub_may_take_with_it() {
    let dataset = Dataset { len: 400, bytes: 1_000, cost: MILLISECOND, ..Dataset::default() };
    let job = |start| Script { workers: 1, ..Script::plain(start, 16, 0, 1) };
    for death in (200..260).step_by(10) {
        let faults = vec![
            (200 * MILLISECOND, Fault::StopTrainerAlone(1, 2 * SECOND)),
            (death * MILLISECOND, Fault::KillTrainer(0)),
            (SECOND, Fault::KillHub),
        ];
        let calm = Scenario::calm(dataset.clone(), 1_000, vec![job(0), job(40 * MILLISECOND)]);
        let follower = &run(&Scenario { order: Order::Stream, faults, ..calm }).trainers[1];
        assert!(follower.taken > 0);
        assert_eq!(follower.passes, [Vec::from_iter(0..400)]);
    }
}

#[test]
fn lengthy_every_schedule_of_streams_keeps_the_promises() {
    check(40..1_000);
}

#[test]
fn lengthy_the_schedules_of_streams_take_rows_and_catch_up() {
    let reports: Vec<_> = (0..100).map(|seed| run(&scenario(seed))).collect();
    let has_taken = reports.iter().filter(|it| it.trainers.iter().any(|it| it.taken > 0)).count();
    let has_caught_up = reports.iter().filter(|report| report.caught_up > 0).count();
    assert!(has_taken >= 30 && has_caught_up >= 20, "only {has_taken} and {has_caught_up} do");
}
