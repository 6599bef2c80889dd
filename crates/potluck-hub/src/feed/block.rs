//! Blocks, and claims on their rows.
//!
//! Whoever may still touch a region holds its [`Allocation`], or an `Rc` of the block that does:
//! the window, a trainer's claim, a worker's attempt. So no region is reused while held.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use potluck_core::window::Cursor;
use potluck_shm::{Allocation, Part};
use serde_bytes::ByteBuf;

use super::peer::PeerId;
use super::stream_placing::Placing;
use crate::protocol::{
    Cause, Item, Key, Lane, Mark, Origin, StepReport, TaskId, TaskKind, TaskTime, Verdict,
};

/// Block ids rise in the order of planning.
pub type BlockId = u64;

/// The hub's own memory for a block and for each row. It counts against the window, or
/// a window of tiny samples would cost many times its size.
const BLOCK_OVERHEAD: u64 = 512;
const ROW_OVERHEAD: u64 = 104;
/// A task that has killed this many workers at one spot is to blame.
const DEATHS_TO_BLAME: usize = 3;

/// The files that one worker may hold in memory. Its blocks keep the list after the worker is gone.
pub type KeptFiles = Rc<RefCell<Vec<ByteBuf>>>;

/// A trainer, as the reader of a block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Taker {
    pub job: u64,
    pub trainer: PeerId,
}

/// A worker's report of a shared stream's step, with what the step cost.
#[derive(Debug)]
pub struct Worked {
    pub report: StepReport,
    pub effort: TaskTime,
    pub took: Duration,
}

#[derive(Debug, Default)]
pub struct Prepared {
    /// The trainer whose worker answered.
    pub maker: Option<PeerId>,
    /// The attempt that won, and its memory.
    pub written: Option<(TaskId, Allocation)>,
    pub rows: u32,
    pub failure: Option<Cause>,
    pub lane_state: ByteBuf,
    pub stream_state: ByteBuf,
    /// Set if its task was a step of a shared stream.
    pub worked: Option<Box<Worked>>,
    /// The files that its rows were made from, and those that its worker had in memory.
    pub files: (ByteBuf, KeptFiles),
}

#[derive(Debug)]
pub struct Block {
    pub id: BlockId,
    /// The task that prepares it.
    pub task: TaskKind,
    /// The rows that the task collates or checks. They are let go once the block is prepared.
    pub inputs: RefCell<Vec<Claim>>,
    /// The trainer that it was planned for.
    pub lead: PeerId,
    /// Its place in the window, while it is there.
    pub place: Cell<Option<Cursor>>,
    /// Under `order="fixed"`, the name by which each row is found in the window.
    pub names: OnceCell<Vec<u64>>,
    /// Set if the window offers it as rows of a finite stream.
    pub placing: OnceCell<Placing>,
    pub prepared: OnceCell<Prepared>,
    /// How often a worker has begun it and not finished in time.
    pub overruns: Cell<u32>,
    pub was_assigned: Cell<bool>,
    /// Whether a worker that is at work has it.
    pub has_worker: Cell<bool>,
    /// Set on rows that only the lead's own workers may prepare.
    pub avoids_pool: bool,
    /// If it is a second try, the trainer whose worker failed at the first.
    pub failed_in: Cell<Option<PeerId>>,
    /// Set if it is the next task of one worker of its lead.
    pub lane: OnceCell<Lane>,
    /// The trainers that have taken rows of it, each with those rows in rising order.
    takers: RefCell<Vec<(Taker, Vec<u32>)>>,
    /// How many [`Claim`]s on it exist. A block is prepared only while there is one.
    claims: Cell<u32>,
    /// At each death of a worker, the row in hand if any, and the worker's trainer.
    deaths: RefCell<Vec<(Option<u32>, PeerId)>>,
}

impl Block {
    pub fn new(id: BlockId, task: TaskKind, lead: PeerId, avoids_pool: bool) -> Rc<Self> {
        Rc::new(Self {
            id,
            task,
            inputs: RefCell::default(),
            lead,
            place: Cell::new(None),
            names: OnceCell::new(),
            placing: OnceCell::new(),
            prepared: OnceCell::new(),
            overruns: Cell::new(0),
            was_assigned: Cell::new(false),
            has_worker: Cell::new(false),
            avoids_pool,
            failed_in: Cell::new(None),
            lane: OnceCell::new(),
            takers: RefCell::default(),
            claims: Cell::new(0),
            deaths: RefCell::default(),
        })
    }

    pub fn is_claimed(&self) -> bool {
        self.claims.get() > 0
    }

    /// Two loaders or ranks of one job must not get the same copy, so a row serves only one of
    /// them.
    pub fn is_open_to(&self, taker: Taker, row: u32) -> bool {
        self.takers.borrow().iter().all(|(known, rows)| {
            known.job != taker.job || *known == taker || rows.binary_search(&row).is_err()
        })
    }

    pub fn mark_taken(&self, taker: Taker, rows: Vec<u32>) {
        self.takers.borrow_mut().push((taker, rows));
    }

    pub fn mark_all_taken(&self, taker: Taker) {
        self.mark_taken(taker, (0..self.samples()).collect());
    }

    pub fn items(&self) -> &[Item] {
        match &self.task {
            TaskKind::Fetch { items, .. } => items,
            _ => &[],
        }
    }

    pub fn index(&self, row: u32) -> Option<u32> {
        match self.items().get(row as usize)?.key {
            Key::Index(index) => u32::try_from(index).ok(),
            Key::Pickled(_) => None,
        }
    }

    /// How many samples it takes from the dataset.
    pub fn samples(&self) -> u32 {
        match &self.task {
            TaskKind::Fetch { items, .. } => items.len() as u32,
            TaskKind::Collate { .. } | TaskKind::Check(_) | TaskKind::CheckFiles(_) => 0,
            TaskKind::Endless { rows, .. } | TaskKind::Stream { rows, .. } => *rows,
            TaskKind::StreamStep(step) => step.batch.rows,
        }
    }

    /// True if it is of use only to the trainer that it was planned for, as a collated batch is.
    pub fn is_private(&self) -> bool {
        !matches!(self.task, TaskKind::Fetch { collate_seed: None, .. } | TaskKind::Endless { .. })
    }

    pub fn is_own_only(&self) -> bool {
        self.avoids_pool || self.is_private()
    }

    /// Whether it is a first try at some rows, which any of its lead's workers may make.
    pub fn is_ordinary_fetch(&self) -> bool {
        let is_first_try = self.failed_in.get().is_none();
        matches!(self.task, TaskKind::Fetch { .. }) && is_first_try && self.lane.get().is_none()
    }

    /// How many rows it compares, if it is a check.
    pub fn checked_rows(&self) -> usize {
        if let TaskKind::Check(origin) = &self.task { origin.row_count() } else { 0 }
    }

    /// Whether only its worker could do its task, because it moves that worker's stream on.
    pub fn is_of_finite_stream(&self) -> bool {
        matches!(self.task, TaskKind::Stream { .. } | TaskKind::StreamStep(_))
    }

    pub fn worked(&self) -> Option<&Worked> {
        self.prepared.get()?.worked.as_deref()
    }

    pub fn mark(&self) -> Option<&Mark> {
        self.worked()?.report.mark.as_ref()
    }

    /// The size of what was written.
    pub fn bytes(&self) -> u64 {
        let written = self.prepared.get().and_then(|prepared| prepared.written.as_ref());
        written.map_or(0, |(_, lease)| lease.region.len)
    }

    pub fn maker(&self) -> Option<PeerId> {
        self.prepared.get()?.maker
    }

    /// A trainer other than this one whose worker has failed at it, or has died of it.
    pub fn failed_in_other_than(&self, trainer: PeerId) -> Option<PeerId> {
        self.failure()?;
        let deaths = self.deaths.borrow();
        deaths.iter().map(|(_, owner)| *owner).chain(self.maker()).find(|other| *other != trainer)
    }

    pub fn is_prepared(&self) -> bool {
        self.prepared.get().is_some()
    }

    pub fn failure(&self) -> Option<&Cause> {
        self.prepared.get()?.failure.as_ref()
    }

    /// False for a row that has failed. Its error goes only to the trainers that had claimed it by
    /// then, and any other trainer gets that index from a new block.
    pub fn offers(&self, row: u32) -> bool {
        self.stored_row(row).is_some()
    }

    /// Where a planned row is stored, given that failed rows are left out.
    fn stored_row(&self, row: u32) -> Option<u32> {
        match self.failure() {
            None => Some(row),
            Some(Cause::Samples(failed)) => {
                let earlier = failed.binary_search_by_key(&row, |(failed, _)| *failed).err()?;
                Some(row - earlier as u32)
            }
            Some(_) => None,
        }
    }

    /// What it counts for in the window, if its samples take `bytes`.
    pub fn weight(&self, bytes: u64) -> u64 {
        let errors = match self.failure() {
            Some(Cause::Samples(failed)) => failed.iter().map(|(_, error)| error.len()).sum(),
            Some(Cause::Task(error)) => error.len(),
            Some(Cause::Differs(Verdict { difference: text, .. }) | Cause::FileChanged(text)) => {
                text.len()
            }
            Some(Cause::Deadly) | None => 0,
        };
        let notes = self.prepared.get().map_or(0, |prepared| {
            let mark = self.mark().map_or(0, |mark| mark.note.len());
            prepared.files.0.len() + prepared.lane_state.len() + prepared.stream_state.len() + mark
        });
        let overhead = BLOCK_OVERHEAD + ROW_OVERHEAD * self.items().len() as u64;
        bytes.saturating_add((errors + notes) as u64 + overhead)
    }

    pub fn finish(&self, prepared: Prepared) {
        let _ = self.prepared.set(prepared);
        self.inputs.take();
    }

    /// Notes that a worker died in this task, and gives up if no retry can help.
    pub fn blame(&self, row: Option<u32>, owner: PeerId) {
        let row = row.filter(|row| (*row as usize) < self.items().len());
        self.deaths.borrow_mut().push((row, owner));
        // A fetch gets a second round, one sample at a time.
        let rounds = if self.items().is_empty() { 1 } else { 2 };
        if self.deaths_at(None) >= rounds * DEATHS_TO_BLAME {
            self.finish(Prepared { failure: Some(Cause::Deadly), ..Prepared::default() });
        }
    }

    fn deaths_at(&self, row: Option<u32>) -> usize {
        self.deaths.borrow().iter().filter(|(at, _)| *at == row).count()
    }

    fn is_one_by_one(&self) -> bool {
        matches!(self.task, TaskKind::Fetch { one_by_one: true, .. })
            || self.deaths_at(None) >= DEATHS_TO_BLAME
    }

    /// The task as a worker gets it, and the rows that have killed too many workers to try again.
    pub fn next_attempt(&self) -> (TaskKind, Vec<u32>) {
        let mut kind = self.task.clone();
        if let TaskKind::Fetch { one_by_one, .. } = &mut kind {
            *one_by_one = self.is_one_by_one();
        }
        let deaths = self.deaths.borrow();
        let rows = deaths.iter().filter_map(|(row, _)| *row);
        (kind, rows.filter(|row| self.deaths_at(Some(*row)) >= DEATHS_TO_BLAME).collect())
    }
}

/// Some planned rows of a block, which one trainer will get.
#[derive(Debug)]
pub struct Claim {
    pub block: Rc<Block>,
    pub rows: Vec<u32>,
}

impl Clone for Claim {
    fn clone(&self) -> Self {
        Self::new(self.block.clone(), self.rows.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.block.claims.update(|claims| claims - 1);
    }
}

impl Claim {
    pub fn new(block: Rc<Block>, rows: Vec<u32>) -> Self {
        block.claims.update(|claims| claims + 1);
        Self { block, rows }
    }

    pub fn all_of(block: Rc<Block>) -> Self {
        let rows = (0..block.samples()).collect();
        Self::new(block, rows)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.rows.iter().filter_map(|row| self.block.items().get(*row as usize))
    }

    /// How the rows were made. A worker fetches a block one by one once any of it has failed.
    pub fn origin(&self, seeds_together: bool) -> Origin {
        if seeds_together && !self.block.is_one_by_one() && self.block.failure().is_none() {
            Origin { items: self.block.items().to_vec(), rows: Some(self.rows.clone()) }
        } else {
            Origin { items: self.items().cloned().collect(), rows: None }
        }
    }

    /// Where the rows are, once the block is prepared and if it holds any.
    pub fn part(&self) -> Option<Part> {
        let prepared = self.block.prepared.get().filter(|prepared| prepared.rows > 0)?;
        let is_step = matches!(self.block.task, TaskKind::StreamStep(_));
        let rows = if self.block.is_private() && !is_step {
            (0..prepared.rows).collect()
        } else {
            self.rows.iter().filter_map(|row| self.block.stored_row(*row)).collect()
        };
        let (task, lease) = prepared.written.as_ref()?;
        let part = Part { block: lease.region, serial: *task, rows };
        Some(part).filter(|part| !(is_step && part.rows.is_empty()))
    }
}

/// Joins single rows into claims, keeping their order.
pub fn claims_of(rows: impl IntoIterator<Item = (Rc<Block>, u32)>) -> Vec<Claim> {
    let mut claims: Vec<Claim> = Vec::new();
    for (block, row) in rows {
        match claims.last_mut() {
            Some(claim) if claim.block.id == block.id => claim.rows.push(row),
            _ => claims.push(Claim::new(block, vec![row])),
        }
    }
    claims
}
