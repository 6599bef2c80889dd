//! The blocks that wait for a worker. One that nobody claims any more just vanishes.
//!
//! Each trainer has a queue for the pooled workers, and the queues take turns in proportion to the
//! workers that their trainers lend. So a job with huge batches cannot starve one with small ones.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::{Rc, Weak};

use super::block::{Block, BlockId};
use super::peer::PeerId;

/// The order of the blocks for trainers' own workers: by trainer, then ordinary fetches last, so
/// that they never hold up a retry or a collation, and then by age.
pub type OwnPlace = (PeerId, bool, BlockId);

#[derive(Debug, Default)]
pub struct Queues {
    /// Blocks that only their lead's own workers may prepare.
    own: BTreeMap<OwnPlace, Weak<Block>>,
    pooled: BTreeMap<PeerId, Queue>,
    /// The `served` of the queue whose turn it was last. A queue that was empty starts from here,
    /// so that it cannot save up turns.
    clock: f64,
}

#[derive(Debug, Default)]
struct Queue {
    blocks: BTreeMap<BlockId, Weak<Block>>,
    /// The rows that were assigned from it, for each worker that its trainer lends.
    served: f64,
}

fn still_wanted(block: &Weak<Block>) -> Option<Rc<Block>> {
    block.upgrade().filter(|block| block.is_claimed() && !block.is_prepared())
}

fn own_place(block: &Block) -> OwnPlace {
    (block.lead, block.is_ordinary_fetch(), block.id)
}

impl Queues {
    /// Queues a block, unless it is prepared or a working worker has it.
    pub fn add(&mut self, block: &Rc<Block>) {
        if block.is_prepared() || block.has_worker.get() {
            return;
        }
        if block.is_own_only() {
            self.own.insert(own_place(block), Rc::downgrade(block));
        } else {
            let queue = self.pooled.entry(block.lead).or_default();
            queue.served = queue.served.max(self.clock);
            queue.blocks.insert(block.id, Rc::downgrade(block));
        }
    }

    /// Takes out the next block for a pooled worker. `lent` counts a trainer's workers.
    pub fn pop_pooled(&mut self, lent: impl Fn(PeerId) -> usize) -> Option<Rc<Block>> {
        loop {
            let waiting = self.pooled.iter_mut().filter(|(_, queue)| !queue.blocks.is_empty());
            let (lead, queue) = waiting.min_by(|a, b| a.1.served.total_cmp(&b.1.served))?;
            if let Some(block) = still_wanted(&queue.blocks.pop_first()?.1) {
                self.clock = queue.served;
                queue.served += f64::from(block.samples()) / lent(*lead).max(1) as f64;
                return Some(block);
            }
        }
    }

    /// The first block after a place that waits for its lead's own workers. It stays queued.
    pub fn next_own(&mut self, after: Bound<OwnPlace>) -> Option<(OwnPlace, Rc<Block>)> {
        loop {
            let (&place, block) = self.own.range((after, Bound::Unbounded)).next()?;
            match still_wanted(block) {
                Some(block) => return Some((place, block)),
                None => self.remove_own(place),
            }
        }
    }

    pub fn remove_own(&mut self, place: OwnPlace) {
        self.own.remove(&place);
    }

    /// Others may still claim the blocks that were planned for a trainer that has left.
    pub fn forget_departed(&mut self, is_present: impl Fn(PeerId) -> bool) {
        self.pooled.retain(|lead, queue| is_present(*lead) || !queue.blocks.is_empty());
    }
}
