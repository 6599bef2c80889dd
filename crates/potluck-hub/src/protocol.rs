//! What trainers, workers and the hub say to each other. Samples never travel here.

mod status;
mod stream;

use std::time::Duration;

use potluck_core::Error;
use potluck_core::window::Cursor;
use potluck_link::ProtocolVersion;
use potluck_shm::{Part, Region};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::status::*;
pub use self::stream::*;

pub const VERSION: ProtocolVersion = ProtocolVersion::of(concat!(
    include_str!("protocol.rs"),
    include_str!("protocol/status.rs"),
    include_str!("protocol/stream.rs")
));
/// The kind of a hub's socket in the runtime directory.
pub const FEED: &str = "feed";
/// The kind of socket at which the hub of a loader that shares nothing can be watched.
pub const UNSHARED: &str = "unshared";

pub const MAX_TRAINERS: usize = 1024;
/// The most batches that one trainer may have asked for and not yet copied.
pub const MAX_PREFETCH: usize = 16_384;
pub const MAX_BATCH_ROWS: usize = 1 << 22;
/// The indices that the hub picks stay below this.
pub const MAX_INDEX: u32 = 1 << 30;

/// Batch ids rise over a trainer's whole life, so an answer from an earlier pass matches nothing.
pub type BatchId = u64;
pub type TaskId = u64;
/// A random number that trainers have in common once the audit has found that their rows agree. It
/// outlasts the hub that chose it, so that a process is admitted only once.
pub type Agreement = u64;

/// What the dataset is indexed with.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Key {
    Index(i64),
    Pickled(ByteBuf),
}

/// A key and a seed, from which any worker can make the same row again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    pub key: Key,
    pub seed: u64,
}

/// How some consecutive rows of a batch were made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub items: Vec<Item>,
    /// If the items were seeded together, the ones that the batch took. Otherwise it took all.
    pub rows: Option<Vec<u32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHub {
    /// A trainer's first message, with its pidfd.
    Join(Join),
    /// Offers a worker, with a socket to it and its pidfd.
    Lend(Loan),
    /// Abandons the trainer's pass, if any, and begins another.
    Begin(PassSettings),
    Request(BatchId, Request),
    /// Puts other samples at some positions of a batch that failed.
    Substitute(BatchId, Vec<(u32, Item)>),
    /// The trainer no longer reads the batch's blocks, or has given the batch up.
    Release(BatchId),
    /// Proposes the seed of a pass in fixed order. The first proposal holds for every job.
    ProposeSeed(PassSeed),
    Ping,
    /// How its training loop is doing, a few times a second at most.
    Report(Activity),
    /// Ends the trainer's pass and takes back its workers, which finish the tasks that they have.
    /// The trainer stays admitted.
    Rest,

    /// A worker's first message, with the CPUs that it may run on.
    Ready(Vec<u16>),
    /// The region of the worker's current task must hold this many bytes.
    Enlarge(u64),
    Done(TaskId, Outcome, TaskTime),

    /// The only message of `potluck status`.
    Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub share: String,
    pub order: String,
    pub pipeline: Pipeline,
    pub window_bytes: u64,
    pub pid: u32,
    /// A random number that all the loaders and ranks of one job have in common.
    pub job: u64,
    /// Set by `potluck lend`, which asks for nothing and counts as no trainer.
    pub lends_only: bool,
    /// How far this process has read, and at which hub.
    pub cursor: Option<(u64, Cursor)>,
    pub profile: Profile,
}

/// How one trainer reads the feed's dataset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// If the hub picks the indices, it picks them from `0..samples`, unless there is a `map`.
    pub samples: u32,
    /// The indices that a trainer of a subset reads, in rising order. Its needs and deliveries then
    /// name each index by its position in this list.
    pub map: Option<Vec<u32>>,
    /// Set if `RequestKind::Latest` draws indices with replacement. With no weights, it draws
    /// evenly.
    pub weights: Option<Vec<f64>>,
    /// Whether a block is seeded once, by its first item. A fixed batch is then one block.
    pub seeds_together: bool,
    /// Whether its workers can make others' rows again. If not, it is admitted unchecked.
    pub is_audited: bool,
    /// Whether the feed's rows are in random order.
    pub is_shuffled: bool,
    /// Whether its passes consist of its own workers' streams.
    pub reads_finite_stream: bool,
    /// Its rank in its job, if it does.
    pub rank: u32,
    /// Whether its dataset seems to draw no random number. This is only shown by `doctor`.
    pub repeats: bool,
    /// Whether `order="any"` would accept its sampler. This only decides what it is advised.
    pub may_reorder: bool,
    /// Whether `share=` was refused, or would be. This too is only for advice.
    pub cannot_share: bool,
    /// Some keys of its own in random order, from which rows can be made to be checked.
    pub audit_keys: Vec<i64>,
    /// How many samples it has, if that is known. Its admission compares no more rows than that.
    pub audit_limit: Option<u64>,
    /// What its process was last told in [`ToTrainer::Agreed`], for the same dataset.
    pub agreement: Option<Agreement>,
    pub timeout: Option<Duration>,
    /// The largest window that its memory limit allows, since any page of the window may be
    /// charged to the job whose worker writes it first.
    pub window_limit: Option<u64>,
    /// Whether the window may grow past the size that it asks for, for a job that is behind.
    pub lets_window_grow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loan {
    /// The worker's id among its trainer's workers.
    pub number: u32,
    pub pid: u32,
    /// The helper of a trainer without workers. It serves others only if nobody else can.
    pub standby: bool,
    /// Workers with the same host number share their CPUs. The hub's own host is 0.
    pub host: u32,
}

/// What the hub must know of a trainer's pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PassSettings {
    /// Under `order="any"`, bitmaps of the indices to serve, one after the other.
    pub needs: Vec<ByteBuf>,
    pub collation: Collation,
    /// Under `order="any"`, whether the trainer is alone and so asks for its sampler's order.
    pub own_order: bool,
    /// Whether deliveries say how their rows were made.
    pub wants_origins: bool,
    /// Whether to make sure, before its first batch, that no file has changed since the feed read
    /// it.
    pub checks_files: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PassSeed {
    /// A hash of the pass's number and the trainer's rank, which is the same in every job.
    pub pass_and_rank: u64,
    /// A hash of the random generators that torch's loader would use for this pass. Two trainers
    /// of one job have the same one exactly if torch would give them the same random numbers.
    pub generators: u64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Collation {
    /// The trainer gets the rows.
    #[default]
    Rows,
    /// One of the trainer's workers collates rows from the window.
    Separate,
    /// One task fetches and collates. Its block is of no use to others.
    Fused,
}

/// A trainer's request for one batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub kind: RequestKind,
    pub collate_seed: u64,
    pub lane: Option<Lane>,
}

/// Makes a batch the next one of a certain worker of the trainer's own, as torch would.
///
/// That worker's random generators go on from batch to batch. It reports their state with each
/// batch, so that a successor can go on from there. The hub does not look into a state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub worker: u32,
    /// Unless it is empty, the state to go on from.
    pub start: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequestKind {
    /// This many of the indices that the pass still needs. The hub picks which.
    Any(u32),
    /// Exactly these items, in this order.
    Fixed(Vec<Item>),
    /// Like `Fixed`, for items that are seeded together although no row depends on its batch. A row
    /// of another batch will do if it has the same key and name. See [`crate::seeds::names`].
    Named { items: Vec<Item>, names: Vec<u64> },
    /// The rows of a recorded batch, made as they were made then.
    Recorded(Vec<Origin>),
    /// This many of the next rows in the window.
    Latest(u32),
    /// The next rows of the stream of the lane's worker. The worker calls `iter()` on the dataset
    /// again whenever `iteration` differs from that of its last task.
    Stream { rows: u32, iteration: u64 },
    /// Like `Stream`, but the rows may come from another job's lane.
    SharedStream(StreamBatch),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToTrainer {
    /// With the arena and the hub's pidfd.
    Welcome(Welcome),
    Batch(BatchId, Delivery),
    /// The trainer must answer with `Substitute` or `Release`.
    Failed(BatchId, Failures),
    /// A trainer of another job has joined.
    Company,
    /// The audit has found that a newcomer's rows agree with those of the admitted trainers.
    Agreed(Agreement),
    Seed(PassSeed),
    /// The audit has found a difference. The trainer must give up its open requests.
    Mismatch(Mismatch),
    /// The feed has read a file that has changed since, as this text says. The trainer must leave,
    /// and may join again with new workers.
    Outdated(String),
    /// The same was found as its pass over a finite stream began. That pass goes on, but takes no
    /// rows of the earlier ones.
    StreamOutdated(String),
    /// One of its workers has been at one sample for too long, or has gone on after all.
    Stuck(u32, Option<PendingTask>),
    Pong(Pong),
    /// The hub will not serve this peer.
    Refused(Error),
    Status(FeedStatus),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mismatch {
    /// How the check failed. See [`TaskKind::Check`].
    pub cause: Cause,
    /// False for a trainer that stays, and must only ask for its open batches again.
    pub must_leave: bool,
    /// Whether the trainer had been taking rows of others.
    pub was_admitted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// Random, and different for each hub.
    pub hub_id: u64,
    pub window_bytes: u64,
    /// The process ids of the other trainers.
    pub trainers: Vec<u32>,
    /// Whether any of them is of another job.
    pub has_company: bool,
    pub workers: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    /// Empty at the end of a stream.
    pub parts: Vec<Part>,
    /// Whether the batch is of one block, which nobody else holds or can still come to.
    pub is_exclusive: bool,
    /// Under `order="any"`, the needs that this batch meets.
    pub indices: Vec<u32>,
    pub origins: Vec<Origin>,
    pub counts: RowCounts,
    /// See [`Notes::lane_state`].
    pub lane_state: ByteBuf,
    /// See [`Notes::stream_state`].
    pub stream_state: ByteBuf,
    pub cursor: Cursor,
    pub prepared: u64,
    /// What the window holds now. Another host need keep no more than that.
    pub window_bytes: u64,
}

impl Delivery {
    /// Its one part, if that is the trainer's alone.
    pub fn exclusive(&self) -> Option<&Part> {
        self.parts.first().filter(|_| self.is_exclusive)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    /// Rows that were planned for another trainer.
    pub hits: u64,
    pub misses: u64,
    /// Rows that were substituted, or passed over in an endless stream.
    pub skipped: u64,
    /// Rows that another trainer's worker prepared.
    pub foreign: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    /// How often this batch has had substitutes.
    pub round: u32,
    pub indices: Vec<u32>,
    pub cause: Cause,
    /// See [`Notes::lane_state`].
    pub lane_state: ByteBuf,
}

/// Why a task, or the batch that needed it, has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// Rows of a block, or positions of a batch, with their packed exceptions.
    Samples(Vec<(u32, ByteBuf)>),
    /// An exception that no one sample is to blame for.
    Task(ByteBuf),
    /// The task keeps killing workers, and no one sample is to blame.
    Deadly,
    /// A [`TaskKind::Check`] has made a row again, and got another.
    Differs(Verdict),
    /// A [`TaskKind::CheckFiles`] has found a change. The text names the file.
    FileChanged(String),
}

/// How a row that a worker made again differs from another trainer's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// Names the field and the sample, for the user.
    pub difference: String,
    /// True if the worker gets the same row each time that it tries, so that the two trainers'
    /// code or data must differ. False if the row is not reproducible, as when it holds the time.
    pub repeats: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pong {
    pub prepared: u64,
    pub pending_task: Option<PendingTask>,
}

/// The unfinished task that a batch waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PendingTask {
    pub worker_pid: Option<u32>,
    /// The worker's number, if it is one of the trainer's own.
    pub own_worker: Option<u32>,
    /// How long the worker has been at one place.
    pub seconds: f32,
    /// The sample in hand if that is known, or else the task's first few.
    pub keys: Vec<Key>,
    /// How long ago a lane of a shared stream last waited for another job or caught up.
    pub since_detour: Option<f32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// With the arena. The region holds the worker's [`Progress`].
    Welcome(Region),
    Task(Task),
    Enlarged(Region),
    Refused(Error),
}

/// What a worker is given to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub kind: TaskKind,
    /// The rows of other blocks that it collates or checks.
    pub inputs: Vec<Part>,
    /// Rows that have killed several workers. They are reported as failed without a try.
    pub deadly: Vec<u32>,
    /// Set if the task is the next one of the worker's lane. See [`Lane::start`].
    pub lane_start: Option<ByteBuf>,
    /// Where to write the block. The size is a guess.
    pub region: Region,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskKind {
    /// Reads these items of a map-style dataset. With a `collate_seed`, it collates them too.
    Fetch {
        items: Vec<Item>,
        collate_seed: Option<u64>,
        /// Fetch and seed each row on its own, so that a death or an error points at one row.
        one_by_one: bool,
    },
    /// Calls `collate_fn` on the task's inputs.
    Collate { seed: u64 },
    /// Reads the next batch of the worker's own finite stream. See [`RequestKind::Stream`].
    Stream { rows: u32, collate: bool, iteration: u64 },
    /// Works on a batch of a stream that jobs share.
    StreamStep(StreamStep),
    /// Reads the next rows of an endless stream. The feed numbers the rows of all its workers
    /// together, so that a trainer can count those that it misses.
    Endless { rows: u32, first_row: u64 },
    /// Makes these rows again and compares them with the task's inputs. It writes no block, and
    /// fails with [`Cause::Differs`] if a row is not the same.
    Check(Origin),
    /// Looks at the files in some workers' [`Notes`]. It writes no block, and fails with
    /// [`Cause::FileChanged`] if one is no longer as it was.
    CheckFiles(Vec<ByteBuf>),
}

impl TaskKind {
    /// Reads rows that any trainer can use.
    pub fn fetch(items: Vec<Item>) -> Self {
        Self::Fetch { items, collate_seed: None, one_by_one: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The size of the block, which leaves out the rows that failed.
    pub bytes: u64,
    pub rows: u32,
    pub failure: Option<Cause>,
    pub notes: Notes,
}

/// What a worker says of a task. Each part may be empty, and only Python reads the bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// The state of the worker's lane after the task, if the task has changed it.
    pub lane_state: ByteBuf,
    /// The files that the task's rows were made from.
    pub files: ByteBuf,
    /// Files that the worker may keep in memory, so that its later rows are made from them too.
    pub kept_files: Vec<ByteBuf>,
    /// For the trainer: where a finite stream is after the batch.
    pub stream_state: ByteBuf,
    pub step: Option<Box<StepReport>>,
}

/// What a task cost, in seconds. Time spent waiting for a free CPU is in neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskTime {
    pub cpu: f32,
    pub blocked: f32,
}

/// What a worker is doing, as one word in shared memory, which outlives a crash.
///
/// The high half is the task. The low half is 0, or 1 plus the row in hand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress(pub u64);

impl Progress {
    pub fn new(task: TaskId, row: Option<u32>) -> Self {
        Self(task << 32 | row.map_or(0, |row| u64::from(row) + 1))
    }

    pub fn is_at(self, task: TaskId) -> bool {
        self.0 >> 32 == task & u64::from(u32::MAX)
    }

    pub fn row(self) -> Option<u32> {
        (self.0 as u32).checked_sub(1)
    }
}

impl Origin {
    /// How many rows it stands for.
    pub fn row_count(&self) -> usize {
        self.rows.as_ref().map_or(self.items.len(), Vec::len)
    }
}

impl RowCounts {
    pub fn rows(&self) -> u64 {
        self.hits + self.misses
    }
}

impl std::ops::AddAssign for RowCounts {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.skipped += other.skipped;
        self.foreign += other.foreign;
    }
}
