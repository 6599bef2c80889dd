//! `potluck status`.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use potluck_core::Result;
use potluck_hub::client::{Report, survey};
use potluck_hub::protocol::{FeedStatus, WorkerState};
use potluck_link::RuntimeDir;
use serde::Serialize;

#[derive(Default, Serialize)]
struct Status {
    feeds: Vec<Feed>,
    models: Vec<potluck_model::Status>,
    /// Why some sockets gave no status.
    unreadable: Vec<String>,
}

#[derive(Serialize)]
struct Feed {
    #[serde(flatten)]
    status: FeedStatus,
    delivered_per_prepared: Option<f64>,
}

pub fn report(json: bool) -> Result<String> {
    let path = RuntimeDir::default_path();
    let mut status = Status::default();
    if path.exists() {
        let directory = RuntimeDir::at(&path, false)?;
        directory.sweep();
        for report in survey(&directory) {
            match report {
                Report::Feed(feed) => status.feeds.push(Feed::new(feed)),
                Report::Unreadable(why) => status.unreadable.push(why),
            }
        }
        for report in potluck_model::statuses(&directory) {
            match report {
                Ok(model) => status.models.push(model),
                Err(why) => status.unreadable.push(why.message),
            }
        }
    }
    status.models.sort_by(|a, b| a.name.cmp(&b.name));
    status.feeds.sort_by(|a, b| a.status.name.cmp(&b.status.name));
    if json {
        return Ok(format!("{:#}", serde_json::json!(status)));
    }
    let unreadable =
        status.unreadable.iter().map(|why| format!("A feed or model cannot be read: {why}."));
    let models = status.models.iter().map(crate::model_status::describe);
    let sections: Vec<_> =
        status.feeds.iter().map(Feed::describe).chain(models).chain(unreadable).collect();
    Ok(if sections.is_empty() { "No feeds are running.".into() } else { sections.join("\n\n") })
}

impl Feed {
    fn new(status: FeedStatus) -> Self {
        let ratio = (status.prepared > 0).then(|| status.delivered as f64 / status.prepared as f64);
        Self { status, delivered_per_prepared: ratio }
    }

    fn describe(&self) -> String {
        let feed = &self.status;
        let workers = |state| feed.workers.iter().filter(|worker| worker.state == state).count();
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
                workers(WorkerState::Busy),
                workers(WorkerState::Stalled)
            ),
            table.trim_fmt(),
        ]
        .join("\n")
    }
}
