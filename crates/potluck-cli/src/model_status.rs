//! The section of `potluck status` for one shared model.

use std::time::Duration;

use potluck_model::Status;

pub fn describe(model: &Status) -> String {
    let mean = model.rows as f64 / model.batches.max(1) as f64;
    let smallest = model.batch_sizes.keys().next().unwrap_or(&0);
    let largest = model.batch_sizes.keys().last().unwrap_or(&0);
    let padding = model.padding_rows as f64 / (model.rows + model.padding_rows).max(1) as f64;
    let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let stage = if model.loaded { "loaded" } else { "loading" };
    // `{:?}` escapes the name, which could otherwise carry terminal commands.
    [
        format!("Model {:?} ({stage}, pid {}, {} callers)", model.name, model.pid, model.callers),
        format!("  queue    {} calls, {} rows", model.queued_calls, model.queued_rows),
        format!(
            "  calls    {} answered, {} failed, {} retries",
            model.calls, model.failed_calls, model.retries
        ),
        format!(
            "  batches  {} of {mean:.1} rows on average ({smallest} to {largest})",
            model.batches
        ),
        format!("  padding  {} rows ({:.0}%)", model.padding_rows, 100.0 * padding),
        format!(
            "  latency  p50 {:.1?}, p99 {:.1?}",
            time(model.p50_seconds),
            time(model.p99_seconds)
        ),
    ]
    .join("\n")
}
