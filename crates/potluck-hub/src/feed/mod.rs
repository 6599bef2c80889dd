//! Everything that a hub decides, as a state machine that is given messages and the time.

mod batch;
mod block;
mod costs;
mod reader;
mod schedule;
mod status;
mod store;
mod trainer;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use potluck_core::{Error, Result};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use self::block::Prepared;
use self::costs::Costs;
use self::status::Counters;
use self::store::Store;
use self::trainer::Trainer;
use self::workers::{ReadProgress, WorkerPool};
use crate::protocol::{
    Cause, Join, Loan, MAX_TRAINERS, Outcome, PassSeed, Pong, RowCounts, TaskId, TaskTime, ToHub,
    ToTrainer, ToWorker, Welcome,
};
use potluck_shm::Allocator;

/// The seeds of this many passes are remembered, for trainers that lag behind.
const KEPT_PASS_SEEDS: usize = 4096;

/// One connection. The caller picks the numbers and never reuses one.
pub type PeerId = u64;

#[derive(Debug)]
pub enum Outgoing {
    Trainer(ToTrainer),
    Worker(ToWorker),
}

#[derive(Debug)]
pub struct Feed {
    id: u64,
    /// The first trainer's settings, which hold for the whole feed.
    founder: Option<Join>,
    trainers: BTreeMap<PeerId, Trainer>,
    /// Trainers that were dropped but may still be reading.
    expelled: BTreeMap<PeerId, Trainer>,
    pool: WorkerPool,
    store: Store,
    memory: Allocator,
    costs: Costs,
    rng: SmallRng,
    pass_seeds: VecDeque<PassSeed>,
    prepared: u64,
    streamed: u64,
    counts: RowCounts,
    counters: Counters,
    outbox: Vec<(PeerId, Outgoing)>,
}

impl Feed {
    /// How often to call [`tick`](Self::tick) while [`is_busy`](Self::is_busy).
    pub const TICK: Duration = Duration::from_millis(100);

    pub fn new(entropy: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(entropy);
        Self {
            id: rng.random(),
            founder: None,
            trainers: BTreeMap::new(),
            expelled: BTreeMap::new(),
            pool: WorkerPool::default(),
            store: Store::new(0),
            memory: Allocator::default(),
            costs: Costs::default(),
            rng,
            pass_seeds: VecDeque::new(),
            prepared: 0,
            streamed: 0,
            counts: RowCounts::default(),
            counters: Counters::default(),
            outbox: Vec::new(),
        }
    }

    /// Handles any message but `Lend`. After an error, [`expel`](Self::expel) the peer.
    pub fn handle(
        &mut self,
        peer: PeerId,
        message: ToHub,
        now: Duration,
        progress: ReadProgress,
    ) -> Result<()> {
        let unexpected = || Error::invalid("a message came from the wrong kind of peer");
        let trainer = self.trainers.get_mut(&peer).ok_or_else(unexpected);
        match message {
            ToHub::Join(join) if trainer.is_err() => self.join(peer, join)?,
            ToHub::Join(_) | ToHub::Lend(_) => return Err(unexpected()),
            ToHub::Begin(pass) => trainer?.begin(pass),
            ToHub::Request(id, request) => {
                trainer?.request(id, request, &mut self.store, &self.costs)?
            }
            ToHub::Substitute(id, substitutes) => {
                let batch = trainer?.batches.get_mut(&id).ok_or_else(unexpected)?;
                batch.substitute(substitutes, &mut self.store, peer)?;
            }
            ToHub::Release(id) => trainer?.release(id),
            ToHub::ProposeSeed(proposal) => {
                trainer.map(drop).map(|()| self.agree(peer, proposal))?
            }
            ToHub::Ping => {
                let unfinished = trainer?.claims().find(|claim| !claim.block.is_prepared());
                let pending_task =
                    unfinished.map(|claim| self.pool.pending_task(&claim.block, progress));
                self.tell(peer, ToTrainer::Pong(Pong { prepared: self.prepared, pending_task }));
            }
            ToHub::Report(activity) => trainer.map(|_| self.counters.reported(peer, activity))?,
            ToHub::Ready(cpus) => self.pool.mark_ready(peer, cpus)?,
            ToHub::Enlarge(bytes) => {
                let region = self.pool.enlarge(peer, bytes, &self.memory)?;
                self.outbox.push((peer, Outgoing::Worker(ToWorker::Enlarged(region))));
            }
            ToHub::Done(task, outcome, effort) => self.done(peer, task, outcome, effort, now)?,
            ToHub::Status => self.tell(peer, ToTrainer::Status(self.status())),
        }
        Ok(())
    }

    fn tell(&mut self, peer: PeerId, message: ToTrainer) {
        self.outbox.push((peer, Outgoing::Trainer(message)));
    }

    fn join(&mut self, peer: PeerId, join: Join) -> Result<()> {
        if self.trainers.len() >= MAX_TRAINERS {
            return Err(Error::invalid(format!("a feed takes at most {MAX_TRAINERS} trainers")));
        }
        if self.founder.is_none() {
            self.store = Store::new(join.window_bytes);
            self.founder = Some(join.clone());
        }
        if self.trainers.is_empty() {
            // A job that starts alone must not depend on one that has ended.
            self.pass_seeds.clear();
        }
        let is_other_job = |other: &Trainer| !other.lends_only && other.job != join.job;
        let has_company = !join.lends_only && self.trainers.values().any(is_other_job);
        let welcome = Welcome {
            has_company,
            hub_id: self.id,
            window_bytes: self.store.window.max_bytes(),
            trainers: self.trainers.values().filter(|t| !t.lends_only).map(|t| t.pid).collect(),
            workers: self.status().workers.len() as u32,
        };
        let cursor = join.cursor.filter(|(hub, _)| *hub == self.id).map_or(0, |(_, cursor)| cursor);
        self.trainers.insert(peer, Trainer::new(peer, &join, cursor.min(self.store.window.end())));
        self.tell(peer, ToTrainer::Welcome(welcome));
        for (id, trainer) in self.trainers.iter_mut().filter(|_| has_company) {
            if !std::mem::replace(&mut trainer.has_had_company, true) && *id != peer {
                self.outbox.push((*id, Outgoing::Trainer(ToTrainer::Company)));
            }
        }
        Ok(())
    }

    fn agree(&mut self, peer: PeerId, proposal: PassSeed) {
        let known = self.pass_seeds.iter().find(|known| known.pass == proposal.pass).copied();
        if known.is_none() {
            self.pass_seeds.truncate(KEPT_PASS_SEEDS);
            self.pass_seeds.push_front(proposal);
        }
        self.tell(peer, ToTrainer::Seed(known.unwrap_or(proposal)));
    }

    /// Handles `Lend`: `worker` is the connection that came with it.
    pub fn lend(&mut self, trainer: PeerId, worker: PeerId, loan: Loan) -> Result<()> {
        if !self.trainers.contains_key(&trainer) {
            return Err(Error::invalid("only a trainer can lend a worker"));
        }
        self.counters.lent(trainer, &loan);
        let progress = self.pool.add_worker(worker, trainer, loan, &self.memory)?;
        self.outbox.push((worker, Outgoing::Worker(ToWorker::Welcome(progress))));
        Ok(())
    }

    fn done(
        &mut self,
        peer: PeerId,
        task: TaskId,
        outcome: Outcome,
        effort: TaskTime,
        now: Duration,
    ) -> Result<()> {
        let Outcome { bytes, rows, failure } = outcome;
        if let Some(Cause::Samples(failed)) = &failure
            && !failed.is_sorted_by(|a, b| a.0 < b.0)
        {
            return Err(Error::invalid("a worker listed its failures out of order"));
        }
        let (mut attempt, took) = self.pool.answer(peer, task, bytes, now)?;
        let Some(block) = attempt.block.upgrade() else { return Ok(()) };
        self.counters.finished(&block, effort, took);
        let samples = if rows > 0 { block.samples() } else { 0 };
        self.prepared += u64::from(samples);
        if !block.is_prepared() {
            tracing::debug!(block = block.id, worker = peer, rows, bytes, ?took, "prepared");
            attempt.lease.trim(bytes);
            let rows = rows.min(block.samples().max(1));
            block.finish(Prepared { written: Some((task, attempt.lease)), rows, failure });
            self.costs.observe(samples, bytes, effort, took);
            self.store.reweigh(&block, bytes);
        }
        Ok(())
    }

    /// Stops serving a peer that may still touch its regions. [`leave`](Self::leave) frees them.
    pub fn expel(&mut self, peer: PeerId) {
        if let Some(mut trainer) = self.trainers.remove(&peer) {
            trainer.begin(Default::default());
            self.expelled.insert(peer, trainer);
        }
        let involved =
            |(id, worker): &(&PeerId, &workers::Worker)| **id == peer || worker.owner == Some(peer);
        let workers: Vec<_> =
            self.pool.workers.iter().filter(involved).map(|(id, _)| *id).collect();
        workers.into_iter().for_each(|worker| self.pool.retire(worker, &mut self.store));
    }

    /// Forgets a peer that is dead or has let go of the shared memory.
    pub fn leave(&mut self, peer: PeerId, progress: ReadProgress) {
        self.pool.reap(peer, &mut self.store, progress);
        self.expel(peer);
        self.expelled.remove(&peer);
        self.counters.left(peer);
    }

    /// Looks for overdue tasks.
    pub fn tick(&mut self, now: Duration, progress: ReadProgress) {
        self.pool.find_stalled(now, &self.costs, &mut self.store, progress);
    }

    pub fn is_busy(&self) -> bool {
        self.pool.is_busy()
    }

    pub fn is_worker(&self, peer: PeerId) -> bool {
        self.pool.workers.contains_key(&peer)
    }

    pub fn has_trainers(&self) -> bool {
        !self.trainers.is_empty()
    }

    /// The source of the feed's regions, for a server to put memory behind.
    pub fn allocator(&self) -> Allocator {
        self.memory.clone()
    }

    /// How long the arena must be before the outgoing messages are sent.
    pub fn extent(&self) -> u64 {
        self.memory.extent()
    }

    pub fn outgoing(&mut self) -> Vec<(PeerId, Outgoing)> {
        std::mem::take(&mut self.outbox)
    }
}
