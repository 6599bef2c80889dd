//! Calls become batches, and outputs become answers. Nothing here touches a socket.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use potluck_core::batching::{self, BatchScheduler, Options, PaddedBatch};
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{PeerId, out_of_turn};
use potluck_shm::block::Header;
use potluck_shm::{Allocation, Arena, BufferPool, Gathered, OwnedArena, Piece, Region};

use crate::Status;
use crate::protocol::{CallId, Failure, Reply};
use crate::rows::{Block, Rows};

/// Numbers the calls of all peers.
type Ticket = u64;
type Batch = PaddedBatch<Ticket>;

/// A batch does not wait for a caller that has been quiet for this long.
const DORMANT_AFTER: Duration = Duration::from_secs(1);
/// Latencies are reported over this many calls.
const RECENT_CALLS: usize = 4096;

/// Calls share a queue if their rows are alike and none must run alone.
#[derive(PartialEq)]
struct QueueKey {
    row: Header,
    alone: Option<Ticket>,
}

struct Caller {
    inputs: Arena,
    answers: OwnedArena,
    /// The answers that the caller has yet to copy.
    unreleased: HashMap<Region, Allocation>,
    one_at_a_time: bool,
    in_flight: usize,
    active: Instant,
}

struct Call {
    peer: PeerId,
    id: CallId,
    alone: bool,
    arrived: Instant,
    input: Block,
    output: Option<(Allocation, Block)>,
}

pub struct Work {
    origin: Instant,
    scheduler: BatchScheduler<QueueKey, Ticket>,
    callers: BTreeMap<PeerId, Caller>,
    /// A piece whose call is not here is skipped: the call failed, or its caller left.
    calls: BTreeMap<Ticket, Call>,
    next_ticket: Ticket,
    running: Option<Batch>,
    /// A batch that fails is run again in two halves, to find the call that is to blame. These go
    /// before anything queued.
    halves: VecDeque<Vec<batching::Piece<Ticket>>>,
    buffers: BufferPool,
    totals: Status,
    latencies: VecDeque<Duration>,
    pub replies: Vec<(PeerId, Reply)>,
}

impl Work {
    pub fn new(name: String, options: Options) -> Result<Self> {
        Ok(Self {
            origin: Instant::now(),
            scheduler: BatchScheduler::new(options)?,
            callers: BTreeMap::new(),
            calls: BTreeMap::new(),
            next_ticket: 0,
            running: None,
            halves: VecDeque::new(),
            buffers: BufferPool::default(),
            totals: Status { name, pid: std::process::id(), ..Status::default() },
            latencies: VecDeque::new(),
            replies: Vec::new(),
        })
    }

    pub fn join(&mut self, peer: PeerId, inputs: Arena, answers: OwnedArena, one_at_a_time: bool) {
        let (unreleased, active) = (HashMap::new(), Instant::now());
        let caller = Caller { inputs, answers, unreleased, one_at_a_time, in_flight: 0, active };
        self.callers.insert(peer, caller);
    }

    pub fn callers(&self) -> impl Iterator<Item = PeerId> {
        self.callers.keys().copied()
    }

    pub fn leave(&mut self, peer: PeerId) {
        if self.callers.remove(&peer).is_some() {
            self.calls.retain(|_, call| call.peer != peer);
        }
    }

    pub fn call(&mut self, peer: PeerId, id: CallId, block: Region, alone: bool) {
        if let Err(error) = self.enqueue(peer, id, block, alone) {
            self.totals.retries += u64::from(error.kind == ErrorKind::Unavailable);
            self.replies.push((peer, Reply::Refused(id, error)));
        }
    }

    fn enqueue(&mut self, peer: PeerId, id: CallId, block: Region, alone: bool) -> Result<()> {
        let caller = self.callers.get_mut(&peer).ok_or_else(out_of_turn)?;
        let input = Block::open(&mut caller.inputs, block)?;
        let (ticket, arrived, header) = (self.next_ticket, Instant::now(), input.header());
        let key =
            QueueKey { row: Header { rows: 1, ..header.clone() }, alone: alone.then_some(ticket) };
        self.scheduler.schedule(key, &ticket, header.rows, arrived - self.origin)?;
        self.calls.insert(ticket, Call { peer, id, alone, arrived, input, output: None });
        self.next_ticket += 1;
        caller.in_flight += 1;
        Ok(())
    }

    pub fn release(&mut self, peer: PeerId, region: Region) {
        self.callers.get_mut(&peer).map(|caller| caller.unreleased.remove(&region));
    }

    /// The time to give the scheduler. If no caller can add to a batch, it is the end of time, so
    /// that every batch is due at once.
    fn scheduler_time(&self) -> Duration {
        let now = Instant::now();
        let may_call = |caller: &Caller| match caller.in_flight {
            0 => now - caller.active < DORMANT_AFTER,
            _ => !caller.one_at_a_time,
        };
        if self.callers.values().any(may_call) { now - self.origin } else { Duration::MAX }
    }

    /// How long until [`begin`](Self::begin) has something, if no call comes.
    pub fn time_to_batch(&self) -> Duration {
        let due = if self.halves.is_empty() { self.scheduler.due() } else { Some(Duration::ZERO) };
        due.map_or(Duration::MAX, |due| due.saturating_sub(self.scheduler_time()))
    }

    /// Gathers the next batch, if one is due.
    pub fn begin(&mut self) -> Option<Piece> {
        loop {
            let now = self.scheduler_time();
            let mut pieces = self.halves.pop_front().or_else(|| self.scheduler.next_batch(now))?;
            pieces.retain(|piece| self.calls.contains_key(&piece.task));
            let Some(first) = pieces.first() else { continue };
            let first = &self.calls[&first.task];
            if first.alone {
                self.replies.push((first.peer, Reply::RunningAlone(Some(first.id))));
            }
            let batch = PaddedBatch::new(pieces, self.scheduler.options());
            let gathered = self.gather(&batch, &first.input);
            self.running = Some(batch);
            match gathered {
                Ok(inputs) => return Some(inputs),
                Err(error) => self.finish(Err(error.into())),
            }
        }
    }

    /// `first` is the input of the batch's first call. The rows of the others are like its rows.
    fn gather(&self, batch: &Batch, first: &Block) -> Result<Piece> {
        let (header, rows) = (first.header(), batch.rows() as usize);
        self.buffers.keep_at_least(2 * header.columns.len());
        let column = |column| {
            let row_bytes = first.span(column, 0..1)?.len();
            let mut bytes = self.buffers.take(row_bytes.saturating_mul(rows))?;
            let (into, mut at) = (bytes.bytes_mut(), 0);
            for (ticket, rows) in batch.inputs() {
                at += self.calls[ticket].input.read(column, rows, &mut into[at..])?;
            }
            Ok(Gathered { bytes, lengths: None })
        };
        let columns = (0..header.columns.len()).map(column).collect::<Result<_>>()?;
        Ok(Piece { schema: header.schema.clone(), rows, columns })
    }

    /// Ends the batch that [`begin`](Self::begin) gave.
    pub fn finish(&mut self, outcome: Result<Rows<'_>, Failure>) {
        let Some(batch) = self.running.take() else { return };
        match outcome {
            Ok(outputs) if outputs.count == batch.rows() => self.scatter(&batch, outputs),
            Ok(Rows { count, .. }) => {
                let rows = batch.rows();
                let message = format!("the model gave {count} rows for a batch of {rows}");
                self.fail(batch, Error::invalid(message).into());
            }
            Err(failure) => self.fail(batch, failure),
        }
    }

    fn fail(&mut self, batch: Batch, failure: Failure) {
        let mut pieces = batch.into_pieces();
        if let [culprit] = &pieces[..] {
            return self.settle(culprit.task, Some(failure));
        }
        self.halves.push_front(pieces.split_off(pieces.len() / 2));
        self.halves.push_front(pieces);
    }

    fn scatter(&mut self, batch: &Batch, outputs: Rows<'_>) {
        self.totals.batches += 1;
        self.totals.rows += u64::from(batch.real_rows());
        self.totals.padding_rows += u64::from(batch.rows() - batch.real_rows());
        *self.totals.batch_sizes.entry(batch.real_rows()).or_default() += 1;
        for (piece, rows) in batch.outputs() {
            match self.write(piece, outputs, rows.start) {
                // Another call may run before this one's next piece, and kill the process. The
                // client must not blame this call for that.
                Ok(()) if !piece.is_last => {
                    let call = self.calls.get(&piece.task).filter(|call| call.alone);
                    self.replies.extend(call.map(|call| (call.peer, Reply::RunningAlone(None))));
                }
                written => self.settle(piece.task, written.err().map(Failure::from)),
            }
        }
    }

    fn write(
        &mut self,
        piece: &batching::Piece<Ticket>,
        outputs: Rows<'_>,
        first: u32,
    ) -> Result<()> {
        let Some(call) = self.calls.get_mut(&piece.task) else { return Ok(()) };
        let Some(caller) = self.callers.get_mut(&call.peer) else { return Ok(()) };
        let header = outputs.header(call.input.header().rows)?;
        let output = match &call.output {
            Some((_, output)) if *output.header() == header => output,
            Some(_) => {
                let message = "the outputs for the pieces of a split call differ in shape or type";
                return Err(Error::invalid(message));
            }
            None => &call.output.insert(Block::create(&caller.answers, header)?).1,
        };
        output.write(piece.rows.clone(), outputs, first)
    }

    fn settle(&mut self, ticket: Ticket, failure: Option<Failure>) {
        let Some(call) = self.calls.remove(&ticket) else { return };
        let Some(caller) = self.callers.get_mut(&call.peer) else { return };
        caller.in_flight -= 1;
        caller.active = Instant::now();
        let region = call.output.as_ref().map(|(output, _)| output.region).unwrap_or_default();
        if failure.is_some() {
            self.totals.failed_calls += 1;
        } else {
            self.totals.calls += 1;
            self.latencies.push_front(caller.active - call.arrived);
            self.latencies.truncate(RECENT_CALLS);
            caller.unreleased.extend(call.output.map(|(output, _)| (region, output)));
        }
        self.replies.push((call.peer, Reply::Answer(call.id, failure.map_or(Ok(region), Err))));
    }

    pub fn status(&self, loaded: bool) -> Status {
        let mut sorted = Vec::from(self.latencies.clone());
        sorted.sort_unstable();
        let at = |percent| sorted.get(sorted.len() * percent / 100).map(Duration::as_secs_f64);
        Status {
            p50_seconds: at(50).unwrap_or(0.0),
            p99_seconds: at(99).unwrap_or(0.0),
            loaded,
            callers: self.callers.len(),
            queued_calls: self.scheduler.num_enqueued(),
            queued_rows: self.scheduler.rows_enqueued(),
            ..self.totals.clone()
        }
    }
}
