//! What jobs that share a finite stream cost in work, time and memory.

use potluck_hub::protocol::Collation;

use crate::scenario::{Dataset, Fault, MILLISECOND, Micros, Order, SECOND, Scenario, Script};
use crate::stream_schedules::allowance;
use crate::stream_worker::START_ROWS;
use crate::world::{Report, run};

const ROWS: u32 = 16_000;
const WORKERS: u32 = 4;
const COST: Micros = 2 * MILLISECOND;
const WINDOW_ROWS: u64 = 4_000;
const BATCH_SIZES: [usize; 4] = [8, 32, 50, 256];
/// What a training loop takes for a row: nothing, or twice what its workers take together.
const LOOPS: [Micros; 2] = [0, 2 * COST / WORKERS as Micros];
/// A job that starts this much later than another is its follower.
const LATE: Micros = 300 * MILLISECOND;

fn job(batch_size: usize, per_row: Micros) -> Script {
    let plain = Script::plain(0, batch_size, per_row * batch_size as Micros, 1);
    Script { workers: WORKERS, depth: 2, rests: true, ..plain }
}

fn sweep(jobs: impl IntoIterator<Item = Script>) -> Scenario {
    let dataset = Dataset { len: ROWS, bytes: 100_000, cost: COST, ..Dataset::default() };
    let calm = Scenario::calm(dataset, WINDOW_ROWS, jobs.into_iter().collect());
    Scenario { order: Order::Stream, cpus: 64, ..calm }
}

fn behind(supplier: Script, followers: impl IntoIterator<Item = Script>) -> Scenario {
    let late = followers.into_iter().map(|job| Script { start: LATE, ..job });
    sweep(std::iter::once(supplier).chain(late))
}

/// Runs it with and without persistent workers, which may not run ahead of their trainers.
fn both_ways(name: &str, scenario: &Scenario) -> [Report; 2] {
    [true, false].map(|rests| {
        let mut scenario = scenario.clone();
        scenario.trainers.iter_mut().for_each(|job| job.rests = rests);
        let report = run(&scenario);
        let [read, past] = [report.prepared, report.caught_up]
            .map(|it| it as f64 / f64::from(scenario.dataset.len));
        let ends: Vec<_> = report.trainers.iter().map(|it| it.finished).collect();
        println!("{name}, rests {rests}: reads {read:.3}, catches up {past:.3}, ends {ends:?}");
        assert!(report.peak_bytes <= allowance(&scenario), "{} bytes", report.peak_bytes);
        report
    })
}

/// The rows that the jobs read before they may take any. The last batch of them is read whole.
fn starts(scenario: &Scenario) -> u64 {
    let start = |job: &Script| START_ROWS.next_multiple_of(job.batch_size as u64);
    scenario.trainers.iter().map(start).sum::<u64>() * u64::from(WORKERS)
}

fn assert_read_once(name: &str, scenario: &Scenario) {
    for report in both_ways(name, scenario) {
        assert!(report.trainers.iter().all(|job| job.finished.is_some()));
        assert_eq!(report.caught_up, 0, "{name}");
        let allowed = u64::from(scenario.dataset.len) + starts(scenario);
        assert!(report.prepared <= allowed, "{name}: {} rows were read", report.prepared);
    }
}

#[test]
fn jobs_with_different_batch_sizes_read_a_stream_once() {
    let mut scenario = sweep([32, 50, 256].map(|size| job(size, 0)));
    scenario.dataset.len = ROWS / 4;
    assert_read_once("short", &scenario);
}

#[test]
fn lengthy_equal_jobs_read_each_row_once() {
    for per_row in LOOPS {
        let plain = job(32, per_row);
        let collated = Script { collation: Collation::Separate, ..plain.clone() };
        let staggered = (0..4).map(|place| Script { start: place * LATE, ..plain.clone() });
        assert_read_once("together", &sweep(vec![plain.clone(); 4]));
        assert_read_once("collated", &sweep(vec![collated; 4]));
        assert_read_once("staggered", &sweep(staggered));
        assert_read_once("batch sizes", &sweep(BATCH_SIZES.map(|size| job(size, per_row))));
    }
}

#[test]
fn lengthy_jobs_with_jittery_loops_read_each_row_about_once() {
    let plain = job(32, LOOPS[1]);
    for seed in 0..4 {
        let jobs = vec![Script { jitter: plain.step / 2, ..plain.clone() }; 4];
        let scenario = Scenario { seed, ..sweep(jobs) };
        for report in both_ways("jittery", &scenario) {
            assert!(report.prepared <= u64::from(ROWS) * 21 / 20 + starts(&scenario));
        }
    }
}

#[test]
fn lengthy_jobs_on_crowded_cpus_go_on_waiting_for_a_supplier_like_themselves() {
    for seed in 0..2 {
        for per_row in LOOPS {
            let scenario = Scenario { seed, cpus: 2, ..sweep(vec![job(32, per_row); 4]) };
            assert_read_once("crowded", &scenario);
        }
        let scenario = Scenario { seed, cpus: 2, ..sweep(BATCH_SIZES.map(|size| job(size, 0))) };
        for report in both_ways("crowded batch sizes", &scenario) {
            assert!(report.caught_up <= u64::from(ROWS) / 20);
        }
    }
}

#[test]
fn lengthy_one_follower_catches_up_for_all_when_the_supplier_dies() {
    const DEATH: Micros = 4 * SECOND;
    for fault in [Fault::KillTrainer(0), Fault::KillWorker(0, 1)] {
        for sizes in [[32; 3], [8, 50, 256]] {
            let followers = sizes.map(|size| job(size, 0));
            let scenario =
                Scenario { faults: vec![(DEATH, fault)], ..behind(job(32, 0), followers) };
            for report in both_ways("supplier dies", &scenario) {
                let (supplier, supplied) = (&report.trainers[0], DEATH / COST * u64::from(WORKERS));
                assert_eq!(supplier.failed.is_some(), matches!(fault, Fault::KillWorker(..)));
                assert!(report.trainers[1..].iter().all(|job| job.finished.is_some()));
                assert!(report.prepared <= u64::from(ROWS) + supplied + starts(&scenario));
            }
        }
    }
}

#[test]
fn lengthy_fast_jobs_lose_little_time_to_a_slow_stopped_or_idle_supplier() {
    const STOP: Micros = SECOND;
    for per_row in LOOPS {
        let fast = job(32, per_row);
        let alone = run(&sweep([fast.clone()])).trainers[0].finished.unwrap();
        let follow = |supplier| behind(supplier, vec![fast.clone(); 3]);
        let idle = Script { step: 30 * SECOND, passes: vec![Some(1)], ..fast.clone() };
        let stop = |fault| Scenario { faults: vec![(STOP, fault)], ..follow(fast.clone()) };
        for (name, scenario) in [
            ("slow loop", follow(job(32, 5 * MILLISECOND))),
            ("slow workers", follow(Script { slowness: 3, ..fast.clone() })),
            ("idle", follow(idle)),
            ("stopped", stop(Fault::StopTrainer(0, None))),
            ("stopped worker", stop(Fault::StopWorker(0, 2, Some(30 * SECOND)))),
        ] {
            for report in both_ways(name, &scenario) {
                // A round of waiting and catching up takes two seconds at most. After one worker
                // has stopped, the other lanes get rows for a while, and then need a second round.
                let rounds = if name == "stopped worker" { 2 } else { 1 };
                let last = report.trainers[1..].iter().map(|job| job.finished.unwrap()).max();
                assert!(
                    last <= Some(LATE + alone + rounds * 2 * SECOND),
                    "{name}: alone takes {alone}"
                );
                // The supplier may read all again for itself, but the three followers share.
                assert!(report.prepared <= 2 * u64::from(ROWS) + starts(&scenario), "{name}");
            }
        }
    }
}

#[test]
fn lengthy_a_stream_of_a_hundred_windows_stays_within_the_window_and_the_prefetch() {
    // Each of the slow jobs is first, so it supplies and is made to run ahead.
    let jobs = [5_000, 3_000, 0, 0, 600].map(|per_row| job(16, per_row));
    let mut scenario =
        Scenario { faults: vec![(SECOND, Fault::StopTrainer(0, None))], ..sweep(jobs) };
    scenario.dataset.len = 40_000;
    scenario.window_bytes = 400 * scenario.dataset.bytes;
    for report in both_ways("long", &scenario) {
        let rows = report.peak_bytes / scenario.dataset.bytes;
        println!("long: {rows} rows at the peak");
        let prefetched = 5 * u64::from(WORKERS) * 2 * 16;
        assert!((200..=400 + prefetched).contains(&rows), "{rows} rows were in memory");
    }
}
