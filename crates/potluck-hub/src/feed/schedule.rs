//! The sharing rule: who gets which rows, and what is prepared next.

use std::rc::Rc;
use std::time::Duration;

use potluck_core::{Result, planner};
use rand::RngExt;

use super::block::{Block, Job};
use super::trainer::Trainer;
use super::{Feed, Outgoing, PeerId};
use crate::protocol::{Item, Key, ToWorker};

impl Feed {
    /// Does all that can be done now. Call it after each round of messages.
    pub fn step(&mut self, now: Duration) -> Result<()> {
        self.read_window();
        self.deliver();
        let readers = self.trainers.values().filter(|trainer| !trainer.lends_only);
        self.store.release_before(readers.map(|t| t.reader.oldest_wanted()).min().unwrap_or(0));
        for block in self.store.wanted() {
            let worker = if block.is_private() {
                self.pool.own_worker(&block, &self.costs)
            } else {
                self.free_worker()
            };
            if let Some(worker) = worker {
                self.assign(worker, &block, now)?;
            }
        }
        while let Some(worker) = self.free_worker()
            && let Some(lead) = self.next_lead()
        {
            let block = self.plan_for(lead);
            self.assign(worker, &block, now)?;
        }
        Ok(())
    }

    fn free_worker(&self) -> Option<PeerId> {
        // A loader that shares nothing gets all the workers that it asked for.
        self.pool.free_worker(&self.costs, self.store.window.max_bytes() > 0)
    }

    fn assign(&mut self, worker: PeerId, block: &Rc<Block>, now: Duration) -> Result<()> {
        // A worker that woke up may be offered the very task that it is late with.
        if !self.pool.has_attempt(worker, block) {
            let task = self.pool.assign(worker, block, now, &self.costs, &self.memory)?;
            tracing::debug!(block = block.id, worker, "assigned");
            self.counters.assigned(block);
            self.outbox.push((worker, Outgoing::Worker(ToWorker::Task(task))));
        }
        self.store.mark_assigned(block);
        Ok(())
    }

    /// Gives for a trainer the surplus below which blocks are planned for it, and the surplus
    /// up to which it takes blocks planned for others.
    ///
    /// The first keeps every useful worker busy, however little each trainer prefetches. The
    /// gap between them lets trainers that do not step in unison still be served together.
    /// A trainer that never waits plans less far ahead, so that others' blocks can serve it.
    fn margins(&self) -> impl Fn(&Trainer) -> (isize, isize) + use<> {
        let window_bytes = self.store.window.max_bytes();
        let (tasks, costs) = (self.pool.capacity(&self.costs), self.costs.clone());
        let affordable = costs.rows_in(window_bytes / 4);
        move |trainer| {
            let block_rows = costs.block_rows(trainer.batch_rows, window_bytes);
            let low = (tasks * block_rows).min(affordable);
            let high = low + (2 * trainer.batch_rows.max(2 * block_rows)).min(affordable / 2);
            if trainer.batches.is_empty() {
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
            trainer.read(&self.store, high as usize);
        }
    }

    fn deliver(&mut self) {
        for (id, trainer) in &mut self.trainers {
            let send = |message| self.outbox.push((*id, Outgoing::Trainer(message)));
            self.counts += trainer.deliver(&mut self.store, self.prepared, send);
        }
    }

    /// Of the trainers that run short, the one that has waited longest for a row.
    fn next_lead(&self) -> Option<PeerId> {
        let margins = self.margins();
        let short = self
            .trainers
            .iter()
            .filter(|(_, t)| t.reader.lacks_rows() && t.surplus() < margins(t).0);
        short.min_by_key(|(_, t)| (t.reader.cursor, t.reader.needs.len())).map(|(id, _)| *id)
    }

    fn plan_for(&mut self, lead_id: PeerId) -> Rc<Block> {
        let lead = &self.trainers[&lead_id];
        let rows = self.costs.block_rows(lead.batch_rows, self.store.window.max_bytes());
        let job = if lead.reader.endless {
            let first_row = self.streamed;
            self.streamed += rows as u64;
            Job::Endless { rows: rows as u32, first_row }
        } else {
            let margins = self.margins();
            let others = self.trainers.iter().filter(|(id, _)| **id != lead_id).map(|(_, t)| t);
            let mut company: Vec<_> = others.filter(|t| t.surplus() < margins(t).1).collect();
            company.sort_by_key(|trainer| (trainer.surplus(), trainer.reader.needs.len()));
            let company: Vec<_> = company.iter().map(|trainer| &trainer.reader.needs).collect();
            let indices = planner::draw(&lead.reader.needs, &company, rows, &mut self.rng);
            let item = |index: u32| Item { key: Key::Index(index.into()), seed: self.rng.random() };
            Job::Fetch {
                items: indices.into_iter().map(item).collect(),
                collate_seed: None,
                one_by_one: false,
            }
        };
        let block = self.store.plan(job, lead_id);
        self.store.publish(&block, self.costs.bytes(block.samples()));
        self.read_window();
        block
    }
}
