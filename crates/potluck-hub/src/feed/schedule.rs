//! The sharing rule: who gets which rows, and what is prepared next.

use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use potluck_core::{Result, planner};
use rand::RngExt;

use super::block::{Block, BlockId};
use super::peer::{Outgoing, PeerId};
use super::state::Feed;
use super::trainer::Trainer;
use crate::protocol::{Item, Key, TaskKind, ToWorker};

impl Feed {
    /// Does all that can be done now. Call it after each round of messages.
    pub fn step(&mut self, now: Duration) -> Result<()> {
        self.judge_file_checks();
        self.audit();
        while std::mem::take(&mut self.has_more_to_do) {
            self.audit();
        }
        for trainer in self.trainers.values_mut() {
            trainer.take_up_requests(&mut self.store, &self.costs, self.union.as_ref());
        }
        self.advance_streams(now);
        self.read_window();
        while let Some(lead) = self.next_lead(false) {
            self.plan_for(lead);
        }
        self.release_window(now);
        self.deliver();
        self.assign_own(now)?;
        while let Some(worker) = self.free_worker() {
            if let Some(block) = self.store.queues.pop_pooled(|lead| self.pool.lent_by(lead)) {
                self.assign(worker, &block, now)?;
            } else if let Some(lead) = self.next_lead(true) {
                self.plan_for(lead);
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Lets go of the blocks that no trainer at work will read. An endless stream is kept whole,
    /// because a trainer that joins starts at its oldest row.
    fn release_window(&mut self, now: Duration) {
        let start = self.store.window.start();
        for trainer in self.trainers.values_mut() {
            trainer.lag.take_if(|lag| !lag.holds(start, now));
        }
        let behind = self.trainers.values().filter_map(|trainer| Some(trainer.lag?.place));
        self.store.release_growth_before(behind.min().unwrap_or(u64::MAX));
        let readers = self.trainers.values().filter(|t| !t.lends_only && !t.is_idle);
        let oldest = |t: &Trainer| if self.streamed > 0 { 0 } else { t.reader.oldest_wanted() };
        self.store.release_before(readers.map(oldest).min().unwrap_or(u64::MAX));
        // An evicted block keeps its memory until the trainers have given up their claims on it.
        // That is done now, because the hub may be idle for long after this step.
        if !self.store.evicted.is_empty() {
            self.read_window();
        }
    }

    fn assign_own(&mut self, now: Duration) -> Result<()> {
        let mut after = Bound::Unbounded;
        while let Some((place @ (lead, is_ordinary, _), block)) = self.store.queues.next_own(after)
        {
            after = Bound::Excluded(place);
            if let Some(worker) = self.pool.own_worker(&block, &self.costs) {
                self.store.queues.remove_own(place);
                self.assign(worker, &block, now)?;
            } else if is_ordinary {
                after = Bound::Excluded((lead, true, BlockId::MAX));
            }
        }
        Ok(())
    }

    fn free_worker(&self) -> Option<PeerId> {
        // A loader that shares nothing gets all the workers that it asked for.
        self.pool.free_worker(&self.costs, self.store.usual_bytes > 0)
    }

    fn assign(&mut self, worker: PeerId, block: &Rc<Block>, now: Duration) -> Result<()> {
        // A worker that woke up may be offered the very task that it is late with.
        if !self.pool.has_attempt(worker, block) {
            let task = self.pool.assign(worker, block, now, &self.costs, &self.memory)?;
            tracing::debug!(block = block.id, worker, "assigned");
            self.counters.assigned(block);
            self.outbox.push((worker, Outgoing::Worker(ToWorker::Task(task))));
        }
        block.has_worker.set(true);
        Ok(())
    }

    /// Gives for a trainer the surplus below which blocks are planned for it, and the surplus
    /// up to which it takes blocks planned for others.
    ///
    /// The first keeps every useful worker busy, however little each trainer prefetches. The
    /// gap between them lets trainers that do not step in unison still be served together.
    /// A trainer that never waits plans less far ahead, so that others' blocks can serve it.
    fn margins(&self) -> impl Fn(&Trainer) -> (isize, isize) + use<> {
        let window_bytes = self.store.usual_bytes;
        let (tasks, costs) = (self.pool.capacity(&self.costs), self.costs.clone());
        let affordable = costs.rows_in(window_bytes / 4);
        move |trainer| {
            let block_rows = costs.block_rows(trainer.batch_rows, window_bytes);
            let low = (tasks * block_rows).min(affordable);
            let high = low + (2 * trainer.batch_rows.max(2 * block_rows)).min(affordable / 2);
            if trainer.batches.is_empty() || !trainer.audit.is_admitted() {
                (0, high as isize)
            } else if trainer.never_waits() {
                (low as isize / 2, high as isize)
            } else {
                (low as isize, high as isize)
            }
        }
    }

    fn read_window(&mut self) {
        let (evicted, margins) = (std::mem::take(&mut self.store.evicted), self.margins());
        for trainer in self.trainers.values_mut() {
            let soon = trainer.open_rows + 2 * trainer.batch_rows;
            evicted.iter().for_each(|block| trainer.reader.release_evicted(block, soon));
            let (_, high) = margins(trainer);
            trainer.read(&mut self.store, high as usize);
        }
    }

    fn deliver(&mut self) {
        for (id, trainer) in
            self.trainers.iter_mut().filter(|(_, t)| t.file_checks.pending.is_empty())
        {
            let send = |message| self.outbox.push((*id, Outgoing::Trainer(message)));
            self.counts += trainer.deliver(&mut self.store, self.prepared, send);
        }
    }

    /// Of the trainers that run short, and are admitted or not, the one that has waited longest.
    fn next_lead(&self, is_admitted: bool) -> Option<PeerId> {
        let fits = |t: &Trainer| t.audit.is_admitted() == is_admitted && !t.audit.defers();
        let mut readers = self.trainers.iter().filter(|(_, t)| fits(t) && t.reader.lacks_rows());
        let first = readers.next()?;
        let margins = self.margins();
        let short =
            std::iter::once(first).chain(readers).filter(|(_, t)| t.surplus() < margins(t).0);
        short
            .min_by_key(|(_, t)| (t.reader.last_taken, t.reader.pass.needs.len()))
            .map(|(id, _)| *id)
    }

    fn plan_for(&mut self, id: PeerId) {
        let lead = &self.trainers[&id];
        let rows = self.costs.block_rows(lead.batch_rows, self.store.usual_bytes);
        let is_alone = !lead.audit.is_admitted() || lead.reader.pass.is_apart;
        let (wanted, unwanted) = match &lead.sampler {
            Some(sampler) if lead.reader.pass.takes_all => {
                (sampler.draw(rows, &mut self.rng), vec![])
            }
            None if lead.reader.pass.takes_all => {
                let task = TaskKind::Endless { rows: rows as u32, first_row: self.streamed };
                self.streamed += rows as u64;
                return self.offer(Some(task), id, is_alone, &[]);
            }
            _ => self.draw(id, rows, is_alone),
        };
        if is_alone {
            let task = self.fetch(&wanted);
            return self.offer(task, id, true, &unwanted);
        }
        // The rows that nobody wants now make a block of their own, which is prepared only if a
        // slower trainer claims it. Either may come first, so that no row tends to be early.
        let mut blocks = [wanted, unwanted];
        if self.rng.random_range(0..blocks[0].len() + blocks[1].len()) >= blocks[0].len() {
            blocks.reverse();
        }
        for indices in blocks {
            let task = self.fetch(&indices);
            self.offer(task, id, false, &[]);
        }
    }

    /// Draws from a trainer's needs. Returns what a trainer with room wants, and the rest.
    fn draw(&mut self, id: PeerId, rows: usize, is_alone: bool) -> (Vec<u32>, Vec<u32>) {
        let (lead, margins) = (&self.trainers[&id].reader, self.margins());
        let has_room = |t: &&Trainer| {
            !is_alone
                && t.audit.is_admitted()
                && t.reader.taker.job != lead.taker.job
                && t.surplus() < margins(t).1
        };
        let mut company: Vec<_> = self.trainers.values().filter(has_room).collect();
        company.sort_by_key(|trainer| (trainer.surplus(), trainer.reader.pass.needs.len()));
        let passes = company.iter().map(|trainer| &trainer.reader.pass);
        let needs: Vec<_> = passes.filter(|pass| !pass.is_apart).map(|pass| &pass.needs).collect();
        let indices = planner::draw(&lead.pass.needs, &needs, rows, &mut self.rng);
        indices.into_iter().partition(|index| {
            lead.members.contains(*index) || company.iter().any(|t| t.reader.wants(*index))
        })
    }

    fn fetch(&mut self, indices: &[u32]) -> Option<TaskKind> {
        let item = |index: &u32| Item { key: Key::Index((*index).into()), seed: self.rng.random() };
        (!indices.is_empty()).then(|| TaskKind::fetch(indices.iter().map(item).collect()))
    }

    /// Puts a new block in the window, or gives it to its lead alone, who passes over `others`.
    fn offer(&mut self, task: Option<TaskKind>, id: PeerId, is_alone: bool, others: &[u32]) {
        let Some(lead) = self.trainers.get_mut(&id) else { return };
        let block = task.map(|task| lead.plan(task, &mut self.store));
        if is_alone {
            lead.reader.claim_own(block.as_ref(), others);
        } else if let Some(block) = &block {
            block.mark_taken(lead.reader.taker, lead.reader.rows_wanted(block));
            self.store.publish(block, 0);
        }
        self.read_window();
        if let Some(block) = block.filter(|block| block.is_claimed()) {
            self.store.reweigh(&block, self.costs.bytes(block.samples()));
            self.read_window();
        }
    }
}
