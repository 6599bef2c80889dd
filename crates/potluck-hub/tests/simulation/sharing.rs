//! How much work eight trainers cost, against the ideal: what the fastest of those that
//! run at each moment would take alone.

use crate::scenario::{Dataset, Micros, Scenario, Script};
use crate::world::run;

const SAMPLES: u32 = 8192;
const BATCH: usize = 32;
const WINDOW_ROWS: u64 = 512;
const WORKERS: u32 = 4;
const COST: Micros = 500;
const SPEEDS: [f64; 8] = [0.6, 1.0, 0.33, 0.9, 0.5, 0.8, 0.2, 0.7];
/// How far apart staggered trainers start, in passes at speed 1.
const STAGGER: f64 = 0.37;

/// `capacity` is the speed that the workers can keep up with. Returns the work over the
/// ideal, and the samples delivered per sample prepared.
fn measure(speeds: [f64; 8], stagger: f64, passes: f64, capacity: f64) -> (f64, f64) {
    let per_sample = capacity * COST as f64 / f64::from(WORKERS);
    let script = |(place, speed): (u8, f64)| {
        let start = f64::from(place) * stagger * f64::from(SAMPLES) * per_sample;
        let step = BATCH as f64 * per_sample / speed;
        Script::plain(start as Micros, BATCH, step as Micros, (passes * speed).round() as usize)
    };
    let mut scripts: Vec<_> = (0..).zip(speeds).map(script).collect();
    scripts.push(Script::lender(WORKERS));
    let dataset = Dataset { len: SAMPLES, bytes: 150_000, cost: COST, ..Dataset::default() };
    let report = run(&Scenario::calm(dataset, WINDOW_ROWS, scripts.clone()));

    let lives = scripts.iter().zip(&report.trainers).take(speeds.len());
    let lives: Vec<_> = lives.map(|(s, record)| s.start..record.finished.unwrap()).collect();
    let mut moments: Vec<_> = lives.iter().flat_map(|life| [life.start, life.end]).collect();
    moments.sort_unstable();
    let ideal_between = |pair: &[Micros]| {
        let running = lives.iter().zip(speeds).filter(|(life, _)| life.contains(&pair[0]));
        let fastest = running.map(|(_, speed)| speed).fold(0.0, f64::max);
        (pair[1] - pair[0]) as f64 * fastest.min(capacity) / per_sample
    };
    let ideal: f64 = moments.windows(2).map(ideal_between).sum();
    let delivered: usize = report.trainers.iter().flat_map(|r| &r.passes).map(Vec::len).sum();
    (report.prepared as f64 / ideal, delivered as f64 / report.prepared as f64)
}

fn check(name: &str, speeds: [f64; 8], stagger: f64, passes: f64) {
    for (limit, capacity) in [("trainers", 100.0), ("workers", 0.25)] {
        let (work, shared) = measure(speeds, stagger, passes, capacity);
        println!(
            "{name}, limited by {limit}: work/ideal {work:.3}, delivered/prepared {shared:.2}"
        );
        assert!(work <= 1.1, "{name}, limited by {limit}, takes {work:.3} times the ideal work");
        assert!(work >= 0.9, "{name}, limited by {limit}, leaves its workers idle");
    }
}

#[test]
fn trainers_that_start_together() {
    check("together", [1.0; 8], 0.0, 4.0);
}

#[test]
fn staggered_trainers() {
    check("staggered", [1.0; 8], STAGGER, 6.0);
}

#[test]
fn trainers_of_mixed_speeds() {
    check("mixed speeds", SPEEDS, 0.0, 6.0);
}

#[test]
fn staggered_trainers_of_mixed_speeds() {
    check("both", SPEEDS, STAGGER, 6.0);
}
