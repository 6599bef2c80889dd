//! Random scenarios, full of faults.

use std::collections::BTreeSet;
use std::ops::Range;

use potluck_hub::client::{Action, Group, SharingState};
use potluck_hub::protocol::Collation;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::footprint::allowance;
use crate::scenario::{Dataset, Fault, MILLISECOND, Micros, Order, SECOND, Scenario, Script};
use crate::world::run;

pub fn one_of<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

fn dataset(rng: &mut SmallRng) -> Dataset {
    let longest = one_of(rng, &[8, 40, 40, 120]);
    let len = rng.random_range(1..=longest);
    let mut some = |chance| {
        let count = if rng.random_bool(chance) { rng.random_range(1..=3) } else { 0 };
        (0..count).map(|_| rng.random_range(0..len)).collect()
    };
    Dataset {
        len,
        slow: some(0.3),
        failing: some(0.3),
        deadly: some(0.15),
        bytes: one_of(rng, &[8, 1_000, 100_000]),
        ragged: rng.random(),
        cost: one_of(rng, &[100, 2_000, 8_000, 30_000]),
        batched: rng.random_bool(0.2),
        flaky: rng.random_bool(0.15),
        remembers: false,
    }
}

fn script(rng: &mut SmallRng, order: Order, span: Micros) -> Script {
    let workers = rng.random_range(0..=3);
    let collations = [Collation::Rows, Collation::Separate, Collation::Fused];
    let possible = match order {
        _ if workers == 0 => 1,
        Order::Any | Order::Latest | Order::Stream => 2,
        Order::Fixed => 3,
    };
    let passes = rng.random_range(1..=3);
    Script {
        start: if rng.random() { 0 } else { rng.random_range(0..span) },
        workers,
        batch_size: one_of(rng, &[1, 3, 4, 8, 16, 50]),
        depth: rng.random_range(1..=4),
        step: one_of(rng, &[0, 1, 10, 50]) * MILLISECOND,
        collation: one_of(rng, &collations[..possible]),
        in_order: rng.random_bool(0.8),
        substitutes: rng.random(),
        rebuilds: rng.random_bool(0.2),
        rests: rng.random_bool(0.4),
        stride: one_of(rng, &[1, 1, 1, 2, 3]),
        is_mapped: order == Order::Any && rng.random(),
        differs_from: rng.random_bool(0.1).then(|| rng.random_range(0..span)),
        shuffle_seed: one_of(rng, &[0, 0, 1]),
        passes: (0..passes).map(|_| rng.random_bool(0.3).then(|| rng.random_range(1..6))).collect(),
        ..Script::lender(0)
    }
}

pub fn fault(rng: &mut SmallRng, trainers: usize) -> Fault {
    let (trainer, worker) = (rng.random_range(0..trainers), rng.random_range(0..2));
    // On either side of the hub's deadlines, so that answers come just in time and late.
    let longest = one_of(rng, &[50 * MILLISECOND, SECOND, 3 * SECOND]);
    let duration = rng.random_range(0..longest);
    let stop = rng.random_bool(0.6).then_some(duration);
    match rng.random_range(0..17) {
        0..2 => Fault::KillHub,
        2 => Fault::StopHub(duration),
        3 => Fault::KillTrainer(trainer),
        4 => Fault::Expel(trainer, duration),
        5..8 => Fault::StopTrainer(trainer, stop),
        8..11 => Fault::KillWorker(trainer, worker),
        11 => Fault::BreakWorkers(trainer),
        12 => Fault::Outdate(trainer),
        13 => Fault::NeedOwnProcess(trainer),
        _ => Fault::StopWorker(trainer, worker, stop),
    }
}

/// Admitted trainers check each other so rarely that only a long run can end in a dispute.
fn scenario(seed: u64) -> Scenario {
    let mut scenario = short_scenario(seed);
    if seed % 20 == 19 && scenario.is_audited && scenario.trainers.len() > 2 {
        scenario.dataset.len = 1_000;
        scenario.trainers[1].differs_from = Some(400 * scenario.dataset.cost);
    }
    scenario
}

fn short_scenario(seed: u64) -> Scenario {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let order = one_of(rng, &[Order::Any, Order::Any, Order::Any, Order::Fixed, Order::Latest]);
    let dataset = dataset(rng);
    // About as long as a pass takes, so that the faults strike while there is work.
    let span = u64::from(dataset.len) * (dataset.cost + MILLISECOND);
    let (trainers, faults) = (rng.random_range(1..=4), rng.random_range(0..=8));
    Scenario {
        seed,
        order,
        window_bytes: one_of(rng, &[0, 1, 4, 16, 40, 1_000]) * (dataset.bytes + 200),
        grown_bytes: (order == Order::Fixed && seed.is_multiple_of(2))
            .then(|| 100 * (dataset.bytes + 200)),
        is_audited: order != Order::Latest && rng.random(),
        dataset,
        cpus: one_of(rng, &[1, 2, 16]),
        latency: one_of(rng, &[50, 50, 2 * MILLISECOND, 40 * MILLISECOND]),
        trainers: (0..trainers).map(|_| script(rng, order, span)).collect(),
        faults: (0..faults)
            .map(|_| (rng.random_range(0..2 * span), fault(rng, trainers)))
            .collect(),
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

/// Runs the scenario of each seed, unless the environment names other seeds.
pub fn check_seeds(
    usual: Range<u64>,
    scenario: fn(u64) -> Scenario,
    allowance: fn(&Scenario) -> u64,
) {
    let seeds = match setting("POTLUCK_SEED") {
        Some(seed) => seed..seed + 1,
        None => usual.start..setting("POTLUCK_SCHEDULES").unwrap_or(usual.end),
    };
    let fails = |seed: &u64| {
        let scenario = scenario(*seed);
        let outcome = std::panic::catch_unwind(|| {
            let (peak, allowed) = (run(&scenario).peak_bytes, allowance(&scenario));
            assert!(peak <= allowed, "{peak} bytes were in use, and {allowed} are allowed");
        });
        outcome.inspect_err(|_| eprintln!("in {scenario:?}")).is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(failed.is_empty(), "set POTLUCK_SEED to one of {failed:?} to replay it");
}

#[test]
fn every_schedule_keeps_the_promises() {
    check_seeds(0..1_000, scenario, allowance);
}

#[test]
fn the_schedules_reach_every_state_of_sharing_and_every_action() {
    // These matches stop compiling when a variant is added, so that it gets a schedule too.
    let names = |(state, action): (SharingState, Action)| {
        let group = match state.group() {
            Group::Numbered(0) => "first group",
            Group::Numbered(_) => "later group",
            Group::Alone(_) => "alone",
        };
        let state = match state {
            SharingState::Outside(_) => "outside",
            SharingState::Sharing(_) => "sharing",
            SharingState::Isolated(_) => "isolated",
            SharingState::Resting(_) => "resting",
        };
        [group, state, action.name()]
    };
    let mut reached = BTreeSet::new();
    let reaches_all = (0..1_000).any(|seed| {
        let records = run(&scenario(seed)).trainers;
        reached.extend(records.into_iter().flat_map(|record| record.transitions).flat_map(names));
        reached.len() == 3 + 4 + 6
    });
    assert!(reaches_all, "the schedules reach only {reached:?}");
}

#[test]
fn a_seed_replays_the_same_run() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| format!("{:?}", run(&scenario(seed))));
        assert_eq!(first, second);
    }
}
