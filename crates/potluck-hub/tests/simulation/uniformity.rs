//! In a single pass, every index is as likely at one position as at another.

use crate::scenario::{Dataset, MILLISECOND, Scenario, Script};
use crate::world::{Report, run};

const SAMPLES: usize = 48;
const RUNS: u64 = 1_000;
/// Positions are counted in this many equal stretches, which shows a slow drift best.
const STRETCHES: usize = 8;

/// How many standard deviations the chi-square of position by index lies above its mean.
fn deviation(orders: &[&Vec<u32>]) -> f64 {
    let samples = orders[0].len();
    let mut counts = vec![[0.0; STRETCHES]; samples];
    for (position, index) in orders.iter().flat_map(|order| order.iter().enumerate()) {
        counts[*index as usize][position * STRETCHES / samples] += 1.0;
    }
    let expected = orders.len() as f64 / STRETCHES as f64;
    let squares: f64 = counts.as_flattened().iter().map(|n| (n - expected).powi(2)).sum();
    // Each run is a permutation, so both margins of the table are fixed.
    let chi_square = squares / expected * (samples - 1) as f64 / samples as f64;
    let freedom = ((samples - 1) * (STRETCHES - 1)) as f64;
    (chi_square - freedom) / (2.0 * freedom).sqrt()
}

/// Tests each pass of each trainer on its own, over many seeds.
fn assert_uniform(slow: Vec<u32>, trainers: Vec<Script>) {
    let dataset =
        Dataset { len: SAMPLES as u32, bytes: 10_000, cost: 1_000, slow, ..Dataset::default() };
    let scenario = Scenario::calm(dataset, 32, trainers);
    let reports: Vec<_> =
        (0..RUNS).map(|seed| run(&Scenario { seed, ..scenario.clone() })).collect();
    for (trainer, script) in scenario.trainers.iter().enumerate() {
        for pass in 0..script.passes.len() {
            let ranks = |report: &Report| -> Vec<u32> {
                let order = &report.trainers[trainer].passes[pass];
                order.iter().map(|index| index / script.stride as u32).collect()
            };
            let orders: Vec<_> = reports.iter().map(ranks).collect();
            let deviation = deviation(&orders.iter().collect::<Vec<_>>());
            println!("trainer {trainer}, pass {pass}: {deviation:+.2} standard deviations");
            assert!(deviation < 4.0, "trainer {trainer}, pass {pass}: {deviation:.1} deviations");
        }
    }
}

fn company() -> Vec<Script> {
    let script = |(start, batch_size, step)| {
        Script::plain(start * MILLISECOND, batch_size, step * MILLISECOND, 2)
    };
    let mut scripts = [(0, 4, 10), (35, 4, 10), (70, 6, 25)].map(script).to_vec();
    scripts.push(Script::lender(3));
    scripts
}

#[test]
fn alone() {
    assert_uniform(Vec::new(), vec![Script { workers: 2, ..Script::plain(0, 4, MILLISECOND, 1) }]);
}

#[test]
fn in_company_at_different_offsets() {
    assert_uniform(Vec::new(), company());
}

#[test]
fn in_folds_that_overlap() {
    let fold = |(script, stride)| Script { stride, is_mapped: true, ..script };
    assert_uniform(Vec::new(), company().into_iter().zip([2, 3, 1, 1]).map(fold).collect());
}

#[test]
fn with_some_samples_much_slower_than_others() {
    assert_uniform((0..8).collect(), company());
}

#[test]
fn the_statistic_notices_one_index_that_avoids_the_front() {
    use rand::SeedableRng;
    use rand::seq::SliceRandom;

    let order = |seed| {
        let mut order: Vec<_> = (0..SAMPLES as u32).collect();
        order.shuffle(&mut rand::rngs::SmallRng::seed_from_u64(seed));
        if let Some(position) = order[..SAMPLES / 4].iter().position(|index| *index == 0) {
            order.swap(position, SAMPLES - 1 - position);
        }
        order
    };
    let orders: Vec<_> = (0..RUNS).map(order).collect();
    assert!(deviation(&orders.iter().collect::<Vec<_>>()) > 4.0);
}
