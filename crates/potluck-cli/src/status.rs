//! `potluck status`.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use potluck_core::Result;
use potluck_hub::protocol::{FeedStatus, TrainerStatus, WorkerState};
use serde_json::json;

use crate::neighbours;
use crate::snapshot::{Snapshot, workers_in};

pub fn report(json: bool) -> Result<String> {
    let snapshot = Snapshot::take()?;
    let Snapshot { feeds, models, unreadable, .. } = &snapshot;
    if json {
        let all = json!({"feeds": feeds, "models": models, "unreadable": unreadable});
        return Ok(format!("{all:#}"));
    }
    let models = models.iter().map(crate::model_status::describe);
    let feeds = feeds.iter().map(|feed| {
        let reasons = neighbours::reasons(feed, feeds).into_iter();
        reasons.fold(describe(feed), |text, reason| format!("{text}\n  {reason}"))
    });
    let sections: Vec<_> = feeds.chain(models).chain(snapshot.complaints()).collect();
    Ok(if sections.is_empty() { "No feeds are running.".into() } else { sections.join("\n\n") })
}

fn describe(feed: &FeedStatus) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["trainer pid", "workers", "delivered", "hits", "misses", "skipped"]);
    for trainer in &feed.trainers {
        let TrainerStatus { pid, workers, delivered, hits, misses, skipped, .. } = *trainer;
        table.add_row([pid.into(), workers.into(), delivered, hits, misses, skipped]);
    }
    table.column_iter_mut().for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    // `{:?}` escapes the name, which could otherwise carry terminal commands.
    [
        format!(
            "Feed {:?} (order {}, hub pid {})",
            feed.name,
            feed.order.escape_debug(),
            feed.hub_pid
        ),
        format!(
            "  samples  {} delivered, {} prepared: {:.2} delivered per sample prepared",
            feed.delivered,
            feed.prepared,
            feed.delivered_per_prepared.unwrap_or_default()
        ),
        format!(
            "  window   {} of {}, {} hits, {} misses",
            ByteSize(feed.window_bytes),
            ByteSize(feed.window_limit),
            feed.hits,
            feed.misses
        ),
        format!(
            "  workers  {} ({} busy, {} stalled)",
            feed.workers.len(),
            workers_in(feed, WorkerState::Busy),
            workers_in(feed, WorkerState::Stalled)
        ),
        table.trim_fmt(),
    ]
    .join("\n")
}
