//! What this user's feeds, shared models and cache say about themselves at one moment.

use std::time::Instant;

use potluck_cache::Summary;
use potluck_core::Result;
use potluck_hub::protocol::{FeedStatus, WorkerState};
use potluck_link::RuntimeDir;

/// A name is cut to this many characters where a line has other things to show.
const NAME_CHARS: usize = 24;

#[derive(Debug)]
pub struct Snapshot {
    pub at: Instant,
    pub feeds: Vec<FeedStatus>,
    /// The loaders that share nothing, each as a feed without a name.
    pub unshared: Vec<FeedStatus>,
    pub cache: Option<Summary>,
    pub models: Vec<potluck_model::Status>,
    /// Why some sockets gave no status.
    pub unreadable: Vec<String>,
}

impl Snapshot {
    pub fn take() -> Result<Self> {
        let mut snapshot = Self {
            at: Instant::now(),
            feeds: vec![],
            unshared: vec![],
            // A cache that cannot be used has been reported by the jobs that tried to.
            cache: Summary::of(&potluck_cache::default_directory()).unwrap_or_default(),
            models: vec![],
            unreadable: vec![],
        };
        let path = RuntimeDir::default_path();
        if path.exists() {
            let directory = RuntimeDir::at(&path, false)?;
            directory.sweep();
            snapshot.feeds = snapshot.readable(potluck_hub::client::statuses(&directory));
            snapshot.unshared =
                snapshot.readable(potluck_hub::client::unshared_statuses(&directory));
            snapshot.models = snapshot.readable(potluck_model::statuses(&directory));
        }
        snapshot.models.sort_by(|a, b| (&a.name, a.pid).cmp(&(&b.name, b.pid)));
        snapshot.feeds.sort_by(|a, b| (&a.name, a.hub_pid).cmp(&(&b.name, b.hub_pid)));
        snapshot.unshared.sort_by_key(|feed| (feed.hub_pid, feed.pipeline.fingerprint.clone()));
        Ok(Self { at: Instant::now(), ..snapshot })
    }

    pub fn all_feeds(&self) -> impl Iterator<Item = &FeedStatus> {
        self.feeds.iter().chain(&self.unshared)
    }

    fn readable<T>(&mut self, answers: Vec<Result<T>>) -> Vec<T> {
        let mut note = |error: potluck_core::Error| self.unreadable.push(error.message);
        answers.into_iter().filter_map(|answer| answer.map_err(&mut note).ok()).collect()
    }

    pub fn complaints(&self) -> impl Iterator<Item = String> {
        self.unreadable.iter().map(|why| format!("A feed or model cannot be read: {why}."))
    }
}

pub fn workers_in(feed: &FeedStatus, state: WorkerState) -> usize {
    feed.workers.iter().filter(|worker| worker.state == state).count()
}

/// A user's name in quotes and escaped, as it could otherwise carry terminal commands.
pub fn short(name: &str) -> String {
    match name.char_indices().nth(NAME_CHARS) {
        Some((end, _)) => format!("{:?}…", &name[..end]),
        None => format!("{name:?}"),
    }
}

pub fn unshared_title(feed: &FeedStatus) -> &'static str {
    match feed.trainers.iter().any(|trainer| trainer.cannot_share) {
        true => "Loader that cannot share",
        false => "Loader without share=",
    }
}

/// Names a feed as a trainer's log does. The name is escaped, as it could carry terminal commands.
pub fn title(feed: &FeedStatus) -> String {
    let (fingerprint, order) =
        (feed.pipeline.fingerprint.escape_debug(), feed.order.escape_debug());
    format!("{:?} ({fingerprint}, order {order})", feed.name)
}
