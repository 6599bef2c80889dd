//! One worker's lane of a shared stream: its trainer's requests, and the steps that answer them.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use potluck_core::window::Cursor;
use serde_bytes::ByteBuf;

use super::patience::{Patience, Supplier};
use super::rows::{LaneKey, Placing};
use crate::feed::batch::Batch;
use crate::feed::block::{Block, Claim};
use crate::feed::peer::PeerId;
use crate::feed::store::Store;
use crate::protocol::{
    Answer, BatchId, Lane, LaneStatus, RowCounts, StepReport, StreamBatch, StreamStep, TaskKind,
    TaskTime,
};

/// A trainer, and the number of one of its workers.
pub type LaneId = (PeerId, u32);

/// The lanes of one trainer's pass.
#[derive(Debug, Default)]
pub struct StreamLanes {
    pub by_worker: BTreeMap<u32, StreamLane>,
    /// See [`LaneKey::file_changes`].
    pub file_changes: u32,
    /// When a lane last waited for another job or caught up, which torch's loader never does.
    pub last_detour: Option<Duration>,
}

impl StreamLanes {
    pub fn request(&mut self, id: BatchId, batch: StreamBatch, lane: Lane) {
        let requests = &mut self.by_worker.entry(lane.worker).or_default().requests;
        requests.push_back(Request { id, batch, start: lane.start });
    }
}

/// A worker's report of a step, with what the step cost.
#[derive(Debug)]
pub struct Worked {
    pub report: StepReport,
    pub effort: TaskTime,
    pub took: Duration,
}

#[derive(Debug)]
struct Request {
    id: BatchId,
    batch: StreamBatch,
    /// See [`Lane::start`].
    start: ByteBuf,
}

#[derive(Debug)]
struct Step {
    batch: StreamBatch,
    claim: Claim,
    offer: Vec<Claim>,
}

/// A batch that is ready for its trainer.
#[derive(Debug)]
struct Ready {
    batch: StreamBatch,
    /// The first is on the step's own block, which carries the worker's notes and any failure.
    claims: Vec<Claim>,
    counts: RowCounts,
}

#[derive(Debug, Default)]
pub struct StreamLane {
    /// The requests that have no answer yet.
    requests: VecDeque<Request>,
    /// The most of them that there have been, which is how many the trainer prefetches.
    depth: usize,
    /// The batch after the last one that was answered.
    following: StreamBatch,
    /// Batches that were made for other jobs' sake before the trainer asked for them.
    ready: VecDeque<Ready>,
    /// The answers that the trainer has not copied yet: each one's first row, and whether it
    /// consists of another worker's blocks.
    sent: VecDeque<(BatchId, u64, bool)>,
    /// A worker gets one step at a time, since each depends on what the window holds by then.
    step: Option<Step>,
    pub status: LaneStatus,
    pub patience: Patience,
    pub awaited: Option<(LaneId, Supplier)>,
    /// The place in the window of the rows that it took last, if it follows another lane.
    pub place: Option<Cursor>,
}

impl StreamLane {
    pub fn key(&self, file_changes: u32) -> Option<LaneKey> {
        Some(LaneKey { file_changes, name: self.status.name? })
    }

    /// The batch that it has to answer next, whether or not the trainer has asked for it.
    pub fn next(&self) -> StreamBatch {
        self.requests.front().map_or(self.following, |request| request.batch)
    }

    pub fn is_asked(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn has_step(&self) -> bool {
        self.step.is_some()
    }

    /// Whether its worker is at its own stream now.
    pub fn is_reading(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.offer.is_empty())
    }

    /// Whether it has read its next batch already, and only has to collate it.
    pub fn is_within_batch(&self) -> bool {
        self.status.position > self.next().first
    }

    /// Whether the trainer has none of this lane's batches to go on with.
    pub fn is_starved(&self) -> bool {
        self.requests.len() >= self.depth.max(1)
    }

    /// If the hub were lost, the worker would have to read the batches again that are still on
    /// their way from another's blocks. So its stream must not go past them.
    pub fn may_read(&self) -> bool {
        self.sent.iter().all(|(_, _, is_foreign)| !is_foreign)
    }

    pub fn bytes_ahead(&self) -> u64 {
        let blocks = self.ready.iter().map(|ready| &ready.claims[0].block);
        blocks.map(|block| block.weight(block.bytes())).sum()
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.step.iter().map(|step| &step.claim)
    }

    /// Gives the worker its next step. With an `offer`, it need not read its own stream.
    pub fn plan(&mut self, (trainer, worker): LaneId, offer: Vec<Claim>, store: &mut Store) {
        let batch = self.next();
        let sent = self.sent.front().map(|(_, first, _)| *first);
        let unasked = self.ready.front().map(|ready| ready.batch.first);
        let marks = offer.iter().filter_map(|claim| Some(claim.block.mark()?.note.clone()));
        let received = sent.or(unasked).unwrap_or(batch.first);
        let task = TaskKind::StreamStep(StreamStep { batch, received, offer: marks.collect() });
        let start = self.requests.front().map(|request| request.start.clone()).unwrap_or_default();
        let block = store.plan_in_lane(task, trainer, Lane { worker, start });
        block.inputs.replace(offer.clone());
        self.place = offer.first().and_then(|claim| claim.block.place.get());
        self.step = Some(Step { batch, claim: Claim::new(block, Vec::new()), offer });
    }

    /// Takes in the step if the worker has finished it, and returns the step's block.
    pub fn finish_step(&mut self, file_changes: u32, store: &mut Store) -> Option<Rc<Block>> {
        let Step { batch, claim, offer } =
            self.step.take_if(|step| step.claim.block.is_prepared())?;
        let (block, prepared) = (&claim.block, claim.block.prepared.get()?);
        // A step without a report has failed, and the trainer must hear of that.
        let report = prepared.worked.as_ref().map(|worked| &worked.report);
        self.status = report.map(|report| report.status).unwrap_or_default();
        if let (Some(key), Some(mark)) = (self.key(file_changes), block.mark())
            && (mark.is_last || prepared.rows > 0)
        {
            let (first, rows, is_last) = (batch.first, prepared.rows, mark.is_last);
            store.publish_stream(block, Placing { key, first, rows, is_last });
        }
        if let Some(answer) = report.map_or(Some(Answer::Block), |report| report.answer) {
            let mut counts = RowCounts::default();
            let offered = offer.iter().map(|claim| claim.rows.len() as u64).sum();
            if offer.is_empty() {
                counts.misses =
                    self.status.position.saturating_sub(batch.first).min(batch.rows.into());
            } else {
                (counts.hits, counts.foreign) = (offered, offered);
                self.patience.note_saved(offered as u32);
            }
            let own = Claim::new(block.clone(), (0..prepared.rows).collect());
            let others = offer.into_iter().filter(|_| answer == Answer::Offer);
            let claims = std::iter::once(own).chain(others).collect();
            self.ready.push_back(Ready { batch, claims, counts });
            self.following = batch.following();
        }
        Some(block.clone())
    }

    /// Matches what is ready with the trainer's requests.
    pub fn answer(&mut self, batches: &mut BTreeMap<BatchId, Batch>) {
        self.depth = self.depth.max(self.requests.len());
        self.sent.retain(|(id, ..)| batches.contains_key(id));
        while let Some(asked) = self.requests.front().map(|request| (request.id, request.batch))
            && let Some(Ready { batch, claims, counts }) = self.ready.pop_front()
        {
            if batch == asked.1 {
                self.requests.pop_front();
                self.sent.push_back((asked.0, batch.first, claims.len() > 1));
                batches.entry(asked.0).and_modify(|batch| batch.answer(claims, counts));
            }
        }
    }
}
