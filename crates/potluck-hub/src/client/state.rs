//! What a trainer's training loop and its background threads have in common.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use potluck_core::window::Cursor;
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Link, Process, Wakeup, socket_pair};
use potluck_shm::{BufferPool, Piece};
use serde_bytes::ByteBuf;

use super::attachment::Attachment;
use super::loop_stats::Reporter;
use crate::open_requests::OpenRequests;
use crate::protocol::{
    Agreement, BatchId, Failures, Loan, Mismatch, Origin, PendingTask, RowCounts, ToHub, Welcome,
};

/// A batch in the trainer's own memory.
#[derive(Debug)]
pub struct Received {
    pub pieces: Vec<Piece>,
    pub indices: Vec<u32>,
    pub origins: Vec<Origin>,
    pub counts: RowCounts,
    pub lane_state: ByteBuf,
    pub stream_state: ByteBuf,
}

#[derive(Debug)]
pub enum Event {
    /// The trainer has joined its feed: for the first time, or again after it was cut off.
    Joined(Welcome),
    /// The hub was lost, and the session has repeated its open requests to a new one.
    HubReplaced,
    /// A remote feed cannot be reached. Until it is joined, the trainer's own workers serve it.
    CutOff(Error),
    Batch(BatchId, Received),
    /// Answer with `Session::substitute` or `Session::give_up`.
    Failed(BatchId, Failures),
    /// The answer to `Session::propose_seed`.
    Seed(u64),
    /// Put this in the profile of the process's next session for the same dataset.
    Agreed(Agreement),
    WorkerDied(u32),
    /// Answer by beginning the rest of the pass again, here or elsewhere.
    Mismatch(Mismatch),
    /// Answer by joining again with new workers. The text names the file that has changed.
    Outdated(String),
    /// One of the trainer's own workers makes no progress.
    Stuck(PendingTask),
}

#[derive(Debug)]
pub(super) struct Lent {
    pub loan: Loan,
    pub control: Link,
    pub process: Arc<Process>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub requests: OpenRequests,
    /// `None` between two hubs. What is not sent then is replayed from `requests`.
    pub link: Option<Link>,
    pub workers: BTreeMap<u32, Lent>,
    pub notices: VecDeque<Event>,
    pub arrived: BTreeMap<BatchId, Event>,
    /// Batches that the present hub has reported as failed.
    pub failed: Vec<BatchId>,
    /// Whether a trainer of another job has ever been in the feed with this one.
    pub has_had_company: bool,
    pub is_listening: bool,
    /// Whether requests are queued that the training loop has yet to send.
    pub has_requests: bool,
    pub pending_task: Option<PendingTask>,
    pub cursor: Option<(u64, Cursor)>,
    /// Samples prepared by earlier hubs, and by this one.
    pub prepared: (u64, u64),
    /// Pings that the present hub has not answered.
    pub unanswered: u32,
    pub reporter: Reporter,
    /// The last attempt to reach a remote feed.
    pub reconnected: Option<Result<Attachment>>,
    /// Whether a private hub stands in for a remote one. The cursor stays that of the remote.
    pub is_cut_off: bool,
    pub closing: bool,
    pub fatal: Option<Error>,
}

impl State {
    /// A lost hub is the receiver's business, so only a message past the limits is an error.
    pub fn queue(&mut self, message: &ToHub) -> Result<()> {
        self.link.as_mut().map_or(Ok(()), |link| link.queue(message))
    }

    pub fn ping(&mut self) -> Result<()> {
        self.unanswered += 1;
        self.queue(&ToHub::Ping)
    }

    /// Connects a worker to the present hub.
    pub fn introduce(&mut self, number: u32) -> Result<()> {
        let (Some(link), Some(worker)) = (&mut self.link, self.workers.get_mut(&number)) else {
            return Ok(());
        };
        let (near, far) = socket_pair()?;
        link.queue_with(&ToHub::Lend(worker.loan), &[near.as_fd(), worker.process.as_fd()])?;
        worker.control.queue_with(&(), &[far.as_fd()])?;
        for end in [&mut worker.control, link] {
            match end.flush() {
                Err(error) if error.kind != ErrorKind::Unavailable => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Shared {
    pub state: Mutex<State>,
    pub buffers: BufferPool,
    pub trainer_wakeup: Wakeup,
    pub receiver_wakeup: Wakeup,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
