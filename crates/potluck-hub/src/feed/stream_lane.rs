//! One worker's lane of a shared stream: its trainer's requests, and the steps that answer them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use potluck_core::window::Cursor;
use serde_bytes::ByteBuf;

use super::batch::Batch;
use super::block::{Block, Claim};
use super::store::Store;
use super::stream_patience::{LaneId, Patience};
use super::stream_placing::{FileChanges, LaneKey, Placing};
use crate::protocol::{
    Answer, BatchId, Lane, LaneStatus, RowCounts, StreamBatch, StreamStep, TaskKind,
};

/// A trainer that has asked for nothing for this long may be waiting for any starved lane. The hub
/// can be wrong about whose turn it is, as when it has only heard the repeated requests.
const SILENCE: Duration = Duration::from_millis(500);

/// The lanes of one trainer's pass.
#[derive(Debug, Default)]
pub struct StreamLanes {
    pub by_worker: BTreeMap<u32, StreamLane>,
    pub file_changes: FileChanges,
    /// Whether the present workers have served an earlier pass.
    has_old_workers: bool,
    /// When a lane last waited for another job or caught up, which torch's loader never does.
    pub last_detour: Option<Duration>,
    /// The worker of the trainer's newest request, and how long ago that came.
    last_asked: u32,
    pub silence: Duration,
}

impl StreamLanes {
    pub fn request(&mut self, id: BatchId, batch: StreamBatch, lane: Lane) {
        let requests = &mut self.by_worker.entry(lane.worker).or_default().requests;
        requests.push_back(Request { id, batch, start: lane.start });
        (self.last_asked, self.silence) = (lane.worker, Duration::ZERO);
    }

    /// Whether the training loop is waiting for a batch. A starved lane alone does not show that,
    /// since the loop takes the lanes in turn. It asks one again just before it goes to the next.
    pub fn is_loop_waiting(&self) -> bool {
        let later = self.by_worker.range((Bound::Excluded(self.last_asked), Bound::Unbounded));
        let mut lanes = later.chain(self.by_worker.range(..=self.last_asked)).map(|(_, lane)| lane);
        if self.silence >= SILENCE {
            return lanes.any(StreamLane::is_starved);
        }
        lanes.find(|lane| !lane.has_ended).is_some_and(StreamLane::is_starved)
    }

    /// Forgets a request that the trainer has given up before its answer.
    pub fn withdraw(&mut self, id: BatchId) {
        self.by_worker.values_mut().for_each(|lane| lane.requests.retain(|it| it.id != id));
    }

    pub fn end_pass(&mut self) {
        self.has_old_workers |= !std::mem::take(&mut self.by_worker).is_empty();
    }

    /// Here and below, `changes` is how many the feed has found so far.
    pub fn note_new_worker(&mut self, changes: u32) {
        self.file_changes = FileChanges { before_workers: changes, before_pass: changes };
        self.has_old_workers = false;
    }

    /// The last of the changes was found by the check at the beginning of this trainer's pass.
    /// Workers that were started for this pass have therefore read only the new file.
    pub fn note_changed_file(&mut self, changes: u32) {
        self.file_changes.before_pass = changes;
        if !self.has_old_workers {
            self.file_changes.before_workers = changes;
        }
    }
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
    bytes: u64,
}

#[derive(Debug, Default)]
pub struct StreamLane {
    /// The requests that have no answer yet.
    requests: VecDeque<Request>,
    /// The most of them that there have been, which is how many the trainer prefetches.
    depth: usize,
    /// The batch after the last one that was answered.
    following: StreamBatch,
    /// Whether it has had a batch without rows, after which the trainer passes it over.
    has_ended: bool,
    /// Batches that were made for other jobs' sake before the trainer asked for them.
    ready: VecDeque<Ready>,
    /// What their blocks weigh together. There may be thousands, and each step of the feed asks.
    bytes_ahead: u64,
    /// The answers that the trainer has not copied yet: each one's first row, and whether it
    /// consists of another worker's blocks.
    sent: VecDeque<(BatchId, u64, bool)>,
    /// A worker gets one step at a time, since each depends on what the window holds by then.
    step: Option<Step>,
    pub status: LaneStatus,
    pub patience: Patience,
    /// The place in the window of the rows that it took last, if it follows another lane.
    pub place: Option<Cursor>,
}

impl StreamLane {
    pub fn key(&self, file_changes: FileChanges) -> Option<LaneKey> {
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
        self.bytes_ahead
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
    pub fn finish_step(
        &mut self,
        file_changes: FileChanges,
        store: &mut Store,
    ) -> Option<Rc<Block>> {
        let Step { batch, claim, offer } =
            self.step.take_if(|step| step.claim.block.is_prepared())?;
        let (block, prepared) = (&claim.block, claim.block.prepared.get()?);
        // A step without a report has failed, and the trainer must hear of that.
        let report = block.worked().map(|worked| &worked.report);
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
                self.patience.note_taken(offered as u32);
            }
            self.has_ended |=
                answer == Answer::Block && prepared.rows == 0 && prepared.failure.is_none();
            let own = Claim::new(block.clone(), (0..prepared.rows).collect());
            let others = offer.into_iter().filter(|_| answer == Answer::Offer);
            let claims = std::iter::once(own).chain(others).collect();
            let bytes = block.weight(block.bytes());
            self.ready.push_back(Ready { batch, claims, counts, bytes });
            self.bytes_ahead += bytes;
            self.following = batch.following();
        }
        Some(block.clone())
    }

    /// Matches what is ready with the trainer's requests.
    pub fn answer(&mut self, batches: &mut BTreeMap<BatchId, Batch>) {
        self.depth = self.depth.max(self.requests.len());
        self.sent.retain(|(id, ..)| batches.contains_key(id));
        while let Some(asked) = self.requests.front().map(|request| (request.id, request.batch))
            && let Some(Ready { batch, claims, counts, bytes }) = self.ready.pop_front()
        {
            self.bytes_ahead -= bytes;
            if batch == asked.1 {
                self.requests.pop_front();
                self.sent.push_back((asked.0, batch.first, claims.len() > 1));
                batches.entry(asked.0).and_modify(|batch| batch.answer(claims, counts));
            }
        }
    }
}
