//! What this user's feeds and shared models say about themselves at one moment.

use std::time::Instant;

use potluck_core::Result;
use potluck_hub::client::{Report, survey};
use potluck_hub::protocol::{FeedStatus, WorkerState};
use potluck_link::RuntimeDir;

/// A name is cut to this many characters where a line has other things to show.
const NAME_CHARS: usize = 24;

#[derive(Debug)]
pub struct Snapshot {
    pub at: Instant,
    pub feeds: Vec<FeedStatus>,
    pub models: Vec<potluck_model::Status>,
    /// Why some sockets gave no status.
    pub unreadable: Vec<String>,
}

impl Snapshot {
    pub fn take() -> Result<Self> {
        let (mut feeds, mut models, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        let path = RuntimeDir::default_path();
        if path.exists() {
            let directory = RuntimeDir::at(&path, false)?;
            directory.sweep();
            for report in survey(&directory) {
                match report {
                    Report::Feed(feed) => feeds.push(*feed),
                    Report::Unreadable(why) => unreadable.push(why),
                }
            }
            for report in potluck_model::statuses(&directory) {
                match report {
                    Ok(model) => models.push(model),
                    Err(why) => unreadable.push(why.message),
                }
            }
        }
        models.sort_by(|a, b| a.name.cmp(&b.name));
        feeds.sort_by(|a, b| (&a.name, a.hub_pid).cmp(&(&b.name, b.hub_pid)));
        Ok(Self { at: Instant::now(), feeds, models, unreadable })
    }

    pub fn complaints(&self) -> impl Iterator<Item = String> {
        self.unreadable.iter().map(|why| format!("A feed or model cannot be read: {why}."))
    }
}

pub fn workers_in(feed: &FeedStatus, state: WorkerState) -> usize {
    feed.workers.iter().filter(|worker| worker.state == state).count()
}

pub fn delivered_per_prepared(feed: &FeedStatus) -> Option<f64> {
    (feed.prepared > 0).then(|| feed.delivered as f64 / feed.prepared as f64)
}

/// What it would have cost to prepare every delivered sample, less what was spent.
pub fn cpu_seconds_saved(feed: &FeedStatus) -> f64 {
    delivered_per_prepared(feed).map_or(0.0, |ratio| (ratio - 1.0).max(0.0) * feed.work.cpu_seconds)
}

/// A user's name in quotes and escaped, as it could otherwise carry terminal commands.
pub fn short(name: &str) -> String {
    match name.char_indices().nth(NAME_CHARS) {
        Some((end, _)) => format!("{:?}…", &name[..end]),
        None => format!("{name:?}"),
    }
}
