//! In fixed order, the window grows for a trainer that is behind, and only for that.

use crate::scenario::{Dataset, MILLISECOND, Micros, Order, SECOND, Scenario, Script};
use crate::world::{Report, run};

const SAMPLES: u32 = 20_000;
const ROW_BYTES: u64 = 100_000;
const USUAL_ROWS: u64 = 500;

/// Each trainer takes 100 rows a second, with a batch size of its own.
fn sweep(starts: &[Micros], most_rows: u64) -> Report {
    let dataset = Dataset { len: SAMPLES, bytes: ROW_BYTES, cost: 500, ..Dataset::default() };
    let script = |(place, start): (usize, &Micros)| {
        let (batch_size, step) = (20 << place, (200 * MILLISECOND) << place);
        Script { workers: 1, ..Script::plain(*start * SECOND, batch_size, step, 1) }
    };
    let calm = Scenario::calm(dataset, USUAL_ROWS, starts.iter().enumerate().map(script).collect());
    run(&Scenario { order: Order::Fixed, grown_bytes: Some(most_rows * ROW_BYTES), ..calm })
}

#[test]
fn a_trainer_that_starts_half_a_minute_later_needs_no_row_of_its_own() {
    let report = sweep(&[0, 30], 10_000);
    assert_eq!(report.prepared, u64::from(SAMPLES));
    // The first rows are kept for a minute, and after that only those between the two trainers.
    assert!(report.peak_bytes < 6_500 * ROW_BYTES, "{} bytes", report.peak_bytes);
}

#[test]
fn the_window_does_not_outgrow_the_memory_for_a_trainer_that_is_too_late() {
    let report = sweep(&[0, 30], 2_000);
    assert_eq!(report.prepared, 2 * u64::from(SAMPLES));
    assert!(report.peak_bytes < 2_300 * ROW_BYTES, "{} bytes", report.peak_bytes);
}

#[test]
fn the_window_shrinks_when_nobody_is_behind() {
    for starts in [&[0][..], &[0, 0], &[0, 100]] {
        let report = sweep(starts, 10_000);
        assert!(report.last_bytes < 2 * USUAL_ROWS * ROW_BYTES, "{} bytes", report.last_bytes);
    }
}
