//! The feed's workers, and the tasks that they have.
//!
//! A worker does its tasks in order. One that stalls keeps them, and their regions, while
//! others get the same tasks with new regions. The first answer wins.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::Duration;

use potluck_core::task_pool::TaskPool;
use potluck_core::{Error, Result};
use potluck_shm::{Allocation, Allocator, Region};
use rustc_hash::FxHashMap;
use serde_bytes::ByteBuf;

use super::block::{Block, Claim, KeptFiles};
use super::costs::{Costs, SHORTEST_LINE};
use super::peer::{PeerId, WorkerInspector};
use super::store::Store;
use crate::protocol::{Loan, PendingTask, Progress, Task, TaskId, TaskKind, WorkerState};

#[derive(Debug)]
pub struct Attempt {
    /// Each attempt has its own id, so a progress word left by a dead worker matches no other.
    task: TaskId,
    pub block: Weak<Block>,
    pub lease: Allocation,
    /// The blocks that the worker reads, kept alive for as long as it may.
    inputs: Vec<Claim>,
}

/// How long one worker has been at one place.
#[derive(Debug, Default)]
pub struct Stillness {
    pub progress: Progress,
    pub duration: Duration,
    /// The duration at which its trainer was last told.
    pub reported: Option<Duration>,
}

#[derive(Debug)]
pub struct Worker {
    /// `None` once it is retired: it then gets no more tasks.
    pub owner: Option<PeerId>,
    /// The trainer whose code it runs, even once it is retired.
    pub lender: PeerId,
    pub loan: Loan,
    progress: Allocation,
    pub stillness: Stillness,
    pub is_ready: bool,
    pub is_stalled: bool,
    /// Whether its process was seen to be stopped, since its last answer.
    pub was_stopped: bool,
    /// Whether it serves all trainers, which it does while its own is admitted.
    is_pooled: bool,
    /// Set once its trainer has taken it back. It gets no more tasks, but finishes those it has.
    pub is_leaving: bool,
    /// Whether it has been given a task of its lane, and so has that lane's state.
    is_in_lane: bool,
    pub kept_files: KeptFiles,
    load: usize,
    /// When it could begin its current task, or finished its last.
    since: Duration,
    /// Whether its newest task is one that any worker could have had.
    has_pooled_task: bool,
    /// When it last wrote a block.
    last_wrote: Duration,
    /// The sizes of its last block of rows and of its last collated batch.
    last_bytes: [u64; 2],
}

impl Worker {
    pub fn state(&self) -> WorkerState {
        match self {
            Self { is_ready: false, .. } => WorkerState::Starting,
            Self { is_stalled: true, .. } => WorkerState::Stalled,
            Self { load: 0, .. } => WorkerState::Idle,
            _ => WorkerState::Busy,
        }
    }

    /// Whether it is starting or has a task.
    pub fn is_at_work(&self) -> bool {
        self.load > 0 || !self.is_ready
    }

    pub fn progress_region(&self) -> Region {
        self.progress.region
    }

    fn is_in_pool(&self) -> bool {
        self.is_pooled && !self.is_stalled && self.owner.is_some() && !self.is_leaving
    }

    fn works_for(&self, trainer: PeerId) -> bool {
        self.owner == Some(trainer) && !self.is_leaving
    }
}

#[derive(Debug, Default)]
pub struct WorkerPool {
    pub workers: BTreeMap<PeerId, Worker>,
    attempts: TaskPool<PeerId, Attempt>,
    pub last_task: TaskId,
    /// For each trainer and worker number, the last state that the lane has reported.
    lane_states: BTreeMap<(PeerId, u32), ByteBuf>,
    /// The CPUs that the workers of each host may use.
    pub cpus: BTreeMap<u32, BTreeSet<u16>>,
}

impl Attempt {
    fn is_at(&self, block: &Block) -> bool {
        std::ptr::eq(self.block.as_ptr(), block)
    }
}

fn out_of_turn() -> Error {
    Error::invalid("a worker spoke of a task that it does not have")
}

impl WorkerPool {
    /// Returns the region for the worker's progress.
    pub fn add_worker(
        &mut self,
        id: PeerId,
        owner: PeerId,
        loan: Loan,
        is_pooled: bool,
        memory: &Allocator,
    ) -> Result<Region> {
        let progress = memory.allocate(8)?;
        let region = progress.region;
        let worker = Worker {
            owner: Some(owner),
            lender: owner,
            loan,
            progress,
            stillness: Stillness::default(),
            is_ready: false,
            is_stalled: false,
            was_stopped: false,
            is_pooled,
            is_leaving: false,
            is_in_lane: false,
            kept_files: KeptFiles::default(),
            load: 0,
            since: Duration::ZERO,
            has_pooled_task: false,
            last_wrote: Duration::ZERO,
            last_bytes: [0; 2],
        };
        self.workers.insert(id, worker);
        Ok(region)
    }

    pub fn mark_ready(&mut self, id: PeerId, cpus: Vec<u16>) -> Result<()> {
        let worker = self.workers.get_mut(&id).ok_or_else(out_of_turn)?;
        if !worker.is_ready {
            (worker.is_ready, worker.is_stalled, worker.was_stopped) = (true, false, false);
            worker.stillness.duration = Duration::ZERO;
        }
        self.cpus.entry(worker.loan.host).or_default().extend(cpus);
        Ok(())
    }

    fn attempts_of(&self, id: PeerId) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.attempts.pending().iter().filter(move |(worker, _)| *worker == id).map(|(_, a)| a)
    }

    pub fn set_pooled(&mut self, owner: PeerId, is_pooled: bool) {
        let own = self.workers.values_mut().filter(|worker| worker.lender == owner);
        own.for_each(|worker| worker.is_pooled = is_pooled);
    }

    /// How many workers a trainer lends.
    pub fn lent_by(&self, owner: PeerId) -> usize {
        self.workers.values().filter(|worker| worker.works_for(owner)).count()
    }

    /// Whether any worker serves all trainers, or will once it has started or goes on.
    pub fn has_pooled_worker(&self) -> bool {
        self.workers.values().any(|w| w.is_pooled && w.owner.is_some() && !w.is_leaving)
    }

    pub fn take_back(&mut self, owner: PeerId) {
        let own = self.workers.values_mut().filter(|worker| worker.lender == owner);
        own.for_each(|worker| worker.is_leaving = true);
        self.lane_states.retain(|(lender, _), _| *lender != owner);
    }

    pub fn note_lane_state(&mut self, id: PeerId, state: &ByteBuf) {
        if let Some(worker) = self.workers.get(&id)
            && worker.works_for(worker.lender)
            && !state.is_empty()
        {
            self.lane_states.insert((worker.lender, worker.loan.number), state.clone());
        }
    }

    pub fn has_started_worker(&self, owner: PeerId) -> bool {
        self.workers.values().any(|worker| worker.works_for(owner) && worker.is_ready)
    }

    /// Tells for a trainer and a number whether that worker is neither starting nor stopped.
    /// One that is long at a task may only be opening a shard, as any other would have to.
    pub fn can_work(&self) -> impl Fn((PeerId, u32)) -> bool + use<> {
        let mut able = FxHashMap::with_capacity_and_hasher(self.workers.len(), Default::default());
        for it in self.workers.values().filter(|worker| worker.works_for(worker.lender)) {
            able.entry((it.lender, it.loan.number)).or_insert(it.is_ready && !it.was_stopped);
        }
        move |worker| able.get(&worker) == Some(&true)
    }

    pub fn workers_per_cpu(&self) -> f64 {
        let cpus: usize = self.cpus.values().map(BTreeSet::len).sum();
        self.workers.len() as f64 / cpus.max(1) as f64
    }

    /// The block that a worker has begun, going by its progress word.
    pub fn block_at(&self, id: PeerId, progress: Progress) -> Option<Rc<Block>> {
        self.attempts_of(id).find(|attempt| progress.is_at(attempt.task))?.block.upgrade()
    }

    /// Lets others do the worker's tasks. It keeps its regions, as it may still write. The tasks of
    /// a lane wait for the worker's successor, except a stream's, which nobody can go on with.
    fn reassign(&self, id: PeerId, store: &mut Store) {
        let blocks = self.attempts_of(id).filter_map(|attempt| attempt.block.upgrade());
        for block in blocks.filter(|block| !block.is_of_finite_stream()) {
            block.has_worker.set(false);
            store.queues.add(&block);
        }
    }

    pub fn stall(&mut self, id: PeerId, store: &mut Store) {
        self.reassign(id, store);
        self.workers.entry(id).and_modify(|worker| worker.is_stalled = true);
    }

    pub fn retire(&mut self, id: PeerId, store: &mut Store) {
        if self.workers.get_mut(&id).and_then(|worker| worker.owner.take()).is_some() {
            self.reassign(id, store);
        }
    }

    /// Forgets a worker that is dead or has let go, and frees its regions.
    pub fn reap(&mut self, id: PeerId, store: &mut Store, inspector: &mut dyn WorkerInspector) {
        // A worker that goes down with its trainer says nothing about its task.
        if let Some(worker) = self.workers.get(&id).filter(|w| w.works_for(w.lender)) {
            let progress = inspector.progress(worker.progress.region);
            self.block_at(id, progress).inspect(|block| block.blame(progress.row(), worker.lender));
        }
        self.retire(id, store);
        if let Some(Worker { loan, .. }) = self.workers.remove(&id)
            && self.workers.values().all(|worker| worker.loan.host != loan.host)
        {
            self.cpus.remove(&loan.host);
        }
        self.attempts.reset_workers(|worker| *worker != id);
    }

    /// Whether a task, or a worker's start, may yet become overdue or recover.
    pub fn is_busy(&self) -> bool {
        self.workers
            .values()
            .any(|worker| worker.is_at_work() || worker.stillness.reported.is_some())
    }

    /// The workers that can take a task from any trainer.
    fn lent(&self) -> impl Iterator<Item = (PeerId, &Worker)> {
        let uses_standbys = !self.workers.values().any(|w| !w.loan.standby && w.is_in_pool());
        let all = self.workers.iter().map(|(id, worker)| (*id, worker));
        all.filter(move |(_, w)| w.is_ready && w.is_in_pool() && (uses_standbys || !w.loan.standby))
    }

    /// For each host, how many of its workers `count`, and how many it takes to fill its CPUs.
    fn count_by_host(
        &self,
        costs: &Costs,
        count: impl Fn(&Worker) -> bool,
    ) -> FxHashMap<u32, [usize; 2]> {
        let useful =
            |(host, cpus): (&u32, &BTreeSet<_>)| (*host, [0, costs.useful_workers(cpus.len())]);
        let mut hosts: FxHashMap<_, _> = self.cpus.iter().map(useful).collect();
        for (_, worker) in self.lent().filter(|(_, worker)| count(worker)) {
            hosts.entry(worker.loan.host).or_default()[0] += 1;
        }
        hosts
    }

    /// How many tasks can usefully be in flight.
    pub fn capacity(&self, costs: &Costs) -> usize {
        let hosts = self.count_by_host(costs, |_| true);
        hosts.values().map(|[lent, useful]| lent.min(useful)).sum::<usize>() * SHORTEST_LINE
    }

    /// The worker for a task that anyone can do. Among equals it is the one that wrote a block
    /// last. Its caches are warm, and it has the shared memory mapped, which takes each worker
    /// long.
    pub fn free_worker(&self, costs: &Costs, spares_cpus: bool) -> Option<PeerId> {
        let hosts = self.count_by_host(costs, |worker| worker.load > 0);
        let has_room =
            |host| !spares_cpus || hosts.get(host).is_some_and(|[busy, useful]| busy < useful);
        let free = self.lent().filter(|(_, worker)| match worker.load {
            0 => has_room(&worker.loan.host),
            // A worker that is busy with its trainer's own task, such as a check, counts as a newly
            // woken one. Otherwise each check would add a worker to those that take pooled tasks.
            load => load < costs.line() && (worker.has_pooled_task || has_room(&worker.loan.host)),
        });
        free.min_by_key(|(_, w)| (w.load, std::cmp::Reverse(w.last_wrote))).map(|(id, _)| id)
    }

    /// The worker for a task that runs its trainer's own code.
    pub fn own_worker(&self, block: &Block, costs: &Costs) -> Option<PeerId> {
        let mut own = self.workers.iter().filter(|(_, w)| w.works_for(block.lead));
        if let Some(lane) = block.lane.get() {
            // The oldest worker with that number comes first. So a replacement gets no task until
            // the hub has heard of its predecessor's death, and the lane's tasks stay in order.
            let (id, worker) = own.find(|(_, w)| w.loan.number == lane.worker)?;
            return (worker.is_ready && worker.load < costs.line()).then_some(*id);
        }
        // A task that finishes a batch, such as a collation, may exceed the worker's limit by one,
        // so that prefetching cannot hold it up.
        let line = costs.line() + usize::from(!block.is_ordinary_fetch());
        let fit = own.filter(|(_, w)| w.is_ready && !w.is_stalled && w.load < line);
        fit.min_by_key(|(_, worker)| worker.load).map(|(id, _)| *id)
    }

    pub fn has_attempt(&self, id: PeerId, block: &Block) -> bool {
        self.attempts_of(id).any(|attempt| attempt.is_at(block))
    }

    pub fn assign(
        &mut self,
        id: PeerId,
        block: &Rc<Block>,
        now: Duration,
        costs: &Costs,
        memory: &Allocator,
    ) -> Result<Task> {
        let worker = self.workers.get_mut(&id).ok_or_else(out_of_turn)?;
        // Guessing the size saves a round trip. The excess is trimmed untouched.
        let guess = match block.task {
            TaskKind::Collate { .. } => worker.last_bytes[1],
            TaskKind::Check(_) | TaskKind::CheckFiles(_) => 0,
            TaskKind::StreamStep(_) => worker.last_bytes[0].max(worker.last_bytes[1]),
            _ => costs.bytes(block.samples()).max(worker.last_bytes[0]),
        };
        let lease = memory.allocate(guess).or_else(|_| memory.allocate(0))?;
        let ((kind, deadly), inputs) = (block.next_attempt(), block.inputs.borrow().clone());
        self.last_task += 1;
        let lane_start = block.lane.get().map(|lane| {
            let is_new = !std::mem::replace(&mut worker.is_in_lane, true);
            let inherited = self.lane_states.get(&(block.lead, lane.worker));
            inherited.filter(|_| is_new && lane.start.is_empty()).unwrap_or(&lane.start).clone()
        });
        let (parts, region) = (inputs.iter().filter_map(Claim::part).collect(), lease.region);
        let task = Task { id: self.last_task, kind, inputs: parts, deadly, lane_start, region };
        if worker.load == 0 {
            worker.since = now;
        }
        (worker.load, worker.has_pooled_task) = (worker.load + 1, !block.is_own_only());
        let block = Rc::downgrade(block);
        self.attempts.add(id, Attempt { task: task.id, block, lease, inputs });
        Ok(task)
    }

    pub fn enlarge(&mut self, id: PeerId, bytes: u64, memory: &Allocator) -> Result<Region> {
        let attempt = self.attempts.find_mut(|worker, _| *worker == id).ok_or_else(out_of_turn)?;
        attempt.lease.trim(0);
        attempt.lease = memory.allocate(bytes)?;
        Ok(attempt.lease.region)
    }

    /// Takes a worker's answer, and says how long the task took.
    pub fn answer(
        &mut self,
        id: PeerId,
        task: TaskId,
        bytes: u64,
        now: Duration,
    ) -> Result<(Attempt, Duration)> {
        let worker = self.workers.get_mut(&id).ok_or_else(out_of_turn)?;
        let fits =
            |of: &PeerId, a: &Attempt| *of == id && a.task == task && bytes <= a.lease.region.len;
        let (_, attempt) = self.attempts.take(fits).ok_or_else(out_of_turn)?;
        let took = now.saturating_sub(std::mem::replace(&mut worker.since, now));
        worker.load -= 1;
        (worker.is_stalled, worker.was_stopped) = (false, false);
        worker.stillness.duration = Duration::ZERO;
        if bytes > 0 {
            worker.last_wrote = now;
            worker.last_bytes[usize::from(!attempt.inputs.is_empty())] = bytes;
        }
        Ok((attempt, took))
    }

    /// Which sample a worker is at, for `asker`.
    pub fn describe(
        &self,
        id: PeerId,
        asker: PeerId,
        inspector: &mut dyn WorkerInspector,
    ) -> PendingTask {
        let Some(worker) = self.workers.get(&id) else { return PendingTask::default() };
        let progress = inspector.progress(worker.progress.region);
        let block = self.block_at(id, progress);
        let items = block.as_ref().map_or(&[][..], |block| match &block.task {
            TaskKind::Check(origin) => &origin.items,
            _ => block.items(),
        });
        let in_hand = progress.row().and_then(|row| items.get(row as usize..=row as usize));
        PendingTask {
            worker_pid: Some(worker.loan.pid),
            own_worker: (worker.lender == asker).then_some(worker.loan.number),
            seconds: worker.stillness.duration.as_secs_f32(),
            keys: in_hand.unwrap_or(items).iter().take(8).map(|item| item.key.clone()).collect(),
            since_detour: None,
        }
    }

    /// What holds up an unfinished block. A task in wait is held up by the one before it.
    pub fn pending_task(
        &self,
        block: &Block,
        asker: PeerId,
        inspector: &mut dyn WorkerInspector,
    ) -> PendingTask {
        let holders = self.attempts.pending().iter().filter(|(_, attempt)| attempt.is_at(block));
        let mut at_work = self.workers.iter().filter(|(_, w)| w.lender == asker && w.is_at_work());
        // A block that no worker has is waiting for the trainer's own.
        let worker = holders.map(|(id, _)| id).next_back().or(at_work.next().map(|(id, _)| id));
        worker.map(|id| self.describe(*id, asker, inspector)).unwrap_or_default()
    }
}
