//! `potluck status`.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use potluck_core::Result;
use potluck_hub::protocol::{FeedStatus, WorkerState};
use serde::Serialize;
use serde_json::json;

use crate::snapshot::{Snapshot, delivered_per_prepared, workers_in};

#[derive(Serialize)]
struct Feed<'a> {
    #[serde(flatten)]
    status: &'a FeedStatus,
    delivered_per_prepared: Option<f64>,
}

pub fn report(json: bool) -> Result<String> {
    let snapshot = Snapshot::take()?;
    let feed = |status| Feed { status, delivered_per_prepared: delivered_per_prepared(status) };
    let feeds: Vec<_> = snapshot.feeds.iter().map(feed).collect();
    if json {
        let (models, unreadable) = (&snapshot.models, &snapshot.unreadable);
        return Ok(format!(
            "{:#}",
            json!({"feeds": feeds, "models": models, "unreadable": unreadable})
        ));
    }
    let models = snapshot.models.iter().map(crate::model_status::describe);
    let sections: Vec<_> =
        feeds.iter().map(Feed::describe).chain(models).chain(snapshot.complaints()).collect();
    Ok(if sections.is_empty() { "No feeds are running.".into() } else { sections.join("\n\n") })
}

impl Feed<'_> {
    fn describe(&self) -> String {
        let feed = self.status;
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(["trainer pid", "workers", "delivered", "hits", "misses", "skipped"]);
        for trainer in &feed.trainers {
            let lent = feed.workers.iter().filter(|w| w.trainer_pid == Some(trainer.pid)).count();
            let (pid, lent) = (trainer.pid.into(), lent as u64);
            table.add_row([
                pid,
                lent,
                trainer.delivered,
                trainer.hits,
                trainer.misses,
                trainer.skipped,
            ]);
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
                self.delivered_per_prepared.unwrap_or_default()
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
}
