//! Shared memory is bounded by the window and what is prefetched, however long a feed runs.

use crate::scenario::{Dataset, Fault, MILLISECOND, Order, SECOND, Scenario, Script};
use crate::world::run;

/// The most that a scenario may use, whatever its faults. The dataset's length is no part of it.
pub fn allowance(scenario: &Scenario) -> u64 {
    let row = scenario.dataset.bytes.next_multiple_of(64);
    let window = scenario.grown_bytes.unwrap_or(scenario.window_bytes);
    let batch = scenario.trainers.iter().map(|script| script.batch_size as u64).max().unwrap_or(0);
    // Blocks are kept small only for the sake of a window.
    let block = batch.max(if window == 0 { 32 } else { 4 }) * row + window / 4;
    let each = |script: &Script| {
        // Claims may hold twice their rows, and a batch lies beside its collated form.
        let prefetched = 3 * (script.depth * script.batch_size) as u64 * row;
        prefetched + window + (2 + 3 * u64::from(script.workers)) * block
    };
    window + scenario.trainers.iter().map(each).sum::<u64>()
}

#[test]
fn twenty_passes_stay_within_the_window_and_the_prefetch() {
    const WINDOW_ROWS: u64 = 1024;
    let dataset = Dataset { len: 4096, bytes: 1 << 16, cost: 500, ..Dataset::default() };
    let script = |(start, step)| Script::plain(start * SECOND, 16, step * MILLISECOND, 20);
    let mut trainers = [(0, 3), (1, 5), (2, 11), (0, 4)].map(script).to_vec();
    trainers.push(Script::lender(4));
    for order in [Order::Any, Order::Fixed, Order::Latest] {
        let faults = vec![(SECOND, Fault::StopTrainer(3, None))];
        let calm = Scenario::calm(dataset.clone(), WINDOW_ROWS, trainers.clone());
        let rows = run(&Scenario { order, faults, ..calm }).peak_bytes / dataset.bytes;
        // Each of the four has three batches asked for, and may keep two more.
        let allowed = WINDOW_ROWS + 4 * (3 + 2) * 16;
        assert!((WINDOW_ROWS / 2..=allowed).contains(&rows), "{order:?} took {rows} rows");
    }
}
