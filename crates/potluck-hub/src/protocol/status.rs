//! What a feed says about itself. Counts run from the start of its hub, unless noted.

use serde::{Deserialize, Serialize};

/// One feed at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FeedStatus {
    pub name: String,
    pub order: String,
    pub pipeline: Pipeline,
    pub hub_pid: u32,
    pub window_bytes: u64,
    pub window_limit: u64,
    /// The window, and the blocks that are being written or read.
    pub shared_bytes: u64,
    pub prepared: u64,
    /// Rows that the audit made again, which `prepared` leaves out.
    pub checked: u64,
    pub delivered: u64,
    /// `None` until a sample has been prepared.
    pub delivered_per_prepared: Option<f64>,
    /// What it would have cost to prepare every delivered sample, less what was spent.
    pub cpu_seconds_saved: f64,
    /// How many workers it takes to keep the CPUs busy, at the recent cost of a sample. The hub
    /// wakes no more than this, rounded up. `None` until samples have used CPU time.
    pub useful_workers: Option<f64>,
    pub hits: u64,
    pub misses: u64,
    /// How many CPUs its workers may run on.
    pub cpus: u32,
    pub work: WorkDone,
    /// Workers that took the place of one that died.
    pub worker_restarts: u64,
    /// Tasks that went to another worker, because the first died, stalled or left.
    pub task_retries: u64,
    pub trainers: Vec<TrainerStatus>,
    pub workers: Vec<WorkerStatus>,
}

/// What tells a feed from others of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    /// The start of the fingerprint in hex, as in a trainer's log.
    pub fingerprint: String,
    /// The outline of what went into it. See [`potluck_core::outline`].
    pub parts: Vec<(String, String)>,
}

/// The time of all finished tasks together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkDone {
    /// On a CPU, preparing samples.
    pub cpu_seconds: f64,
    /// Blocked while preparing samples, on a disk, say.
    pub blocked_seconds: f64,
    /// In a trainer's own `collate_fn`.
    pub collate_seconds: f64,
    /// From start to answer. It includes the above, and waiting for a free CPU.
    pub busy_seconds: f64,
}

/// One trainer of a feed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainerStatus {
    /// Unique in its feed, which a pid is not: one process may have several loaders.
    pub id: u64,
    pub pid: u32,
    /// The same for all the loaders and ranks of one job.
    pub job: u64,
    /// Its rank, if it reads a finite stream. Otherwise 0.
    pub rank: u32,
    /// How many workers it lends.
    pub workers: u32,
    /// Whether it has passed the audit, and so takes rows of others and makes rows for them.
    pub is_admitted: bool,
    /// Whether its dataset seems to draw no random number.
    pub repeats: bool,
    /// Whether `order="any"` would accept its sampler.
    pub may_reorder: bool,
    /// Whether `share=` was refused, or would be.
    pub cannot_share: bool,
    /// Set if other jobs read its finite stream, but none has had a lane in common with its job.
    pub stream_difference: Option<StreamDifference>,
    pub delivered: u64,
    pub hits: u64,
    pub misses: u64,
    pub skipped: u64,
    pub activity: Activity,
}

/// The first thing in which two jobs' lanes of one stream differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamDifference {
    /// The numbers of their workers or ranks.
    Workers,
    /// The states of their generators.
    Seeds,
    /// Their samples, although all else is equal.
    Samples,
}

/// A training loop's own statistics, from its first `next()` to its latest report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub running_seconds: f64,
    /// Spent in `next()`, including a call that has not yet returned.
    pub waited_seconds: f64,
    /// Returned by `next()`.
    pub samples: u64,
    /// The number of the present pass, from 0.
    pub pass: u64,
    /// The batches that this pass has had, and how many it has in all, if that is known.
    pub batches: u64,
    pub pass_batches: Option<u64>,
    /// How often it has had to go on with a new hub.
    pub hub_restarts: u64,
}

/// One worker of a feed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub pid: u32,
    pub trainer_pid: Option<u32>,
    pub state: WorkerState,
}

/// What a worker is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Starting,
    Idle,
    Busy,
    /// Its task is overdue, and it gets no other until it answers.
    Stalled,
}
