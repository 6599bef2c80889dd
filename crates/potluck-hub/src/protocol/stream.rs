//! What is said about a finite stream that jobs share. `feed/stream_election.rs` explains how.
//!
//! Rows are numbered within their lane, from the start of an iteration.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// One batch of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamBatch {
    /// The worker calls `iter()` on the dataset again whenever this changes.
    pub iteration: u64,
    pub first: u64,
    /// With no rows, the worker only brings its own stream to `first`.
    pub rows: u32,
}

/// One piece of a worker's work on a batch. A batch may take several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamStep {
    pub batch: StreamBatch,
    /// The trainer has all batches before this row. A new hub may ask for any later one again.
    pub received: u64,
    /// The [`Mark::note`] of each block that holds some of the batch. The task's inputs are those
    /// rows. If this is empty, the worker must read the batch from its own stream.
    pub offer: Vec<ByteBuf>,
}

/// Lanes with one name have the same rows. Each part is a hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneName {
    /// Of the rank, the worker's number, and how many ranks and workers there are.
    pub worker: u64,
    /// Of the states of the generators and of the dataset, as the iteration began.
    pub seeds: u64,
    /// Of the first row, and of the generators that the stream made for itself.
    pub start: u64,
}

/// Where a worker stands after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaneStatus {
    /// `None` while the lane can neither give nor take rows.
    pub name: Option<LaneName>,
    /// Whether it has read enough of its own stream to compare that with another's.
    pub may_take: bool,
    /// Whether it may make batches that its trainer has not asked for yet.
    pub may_run_ahead: bool,
    /// How far its own stream is. That is before its next batch if it has taken rows of others.
    pub position: u64,
}

/// What a worker says of a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepReport {
    pub status: LaneStatus,
    /// How many rows it has read from its own stream, including those that it only read past.
    pub rows_read: u32,
    /// Set if the step's block holds the batch's rows as the stream gave them, for other jobs.
    pub mark: Option<Mark>,
    /// `None` if the batch needs another step.
    pub answer: Option<Answer>,
}

/// Comes with a block of a stream's rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// Whether the stream ends with the block, which may then have no rows.
    pub is_last: bool,
    /// What another worker needs in order to check the rows and to go on after them.
    pub note: ByteBuf,
}

/// What the trainer is to get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The step's block or its failure. If it has neither, the stream has ended.
    Block,
    /// The rows that were offered, as they are.
    Offer,
}

impl StreamBatch {
    pub fn end(self) -> u64 {
        self.first.saturating_add(self.rows.into())
    }

    pub fn following(self) -> Self {
        Self { first: self.end(), ..self }
    }
}
