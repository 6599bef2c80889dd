//! The blocks that are planned, and the window of those that can be shared.
//!
//! A block enters the window when it is planned, not when it is done. So rows are handed
//! over in the order of planning, and cheap samples do not drift to the front.

use std::rc::{Rc, Weak};

use potluck_core::window::{Cursor, Window};
use rustc_hash::FxHashMap;

use super::block::{Block, BlockId, Claim};
use super::peer::PeerId;
use super::queues::Queues;
use super::stream_placing::Placing;
use super::stream_rows::StreamRows;
use crate::protocol::{Item, Key, Lane, TaskKind};

/// What a window keeps for a latecomer when every trainer has gone past it.
const SPENT_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct Store {
    pub window: Window<Rc<Block>>,
    /// The window holds more than this only for a job that is behind. See `lag.rs`.
    pub usual_bytes: u64,
    /// Under `order="fixed"`, the window's rows by their name, which is usually their seed.
    by_name: FxHashMap<u64, (Weak<Block>, u32)>,
    pub streams: StreamRows,
    /// The most that the window may hold, and how much of that is kept free for other blocks.
    most_bytes: u64,
    bytes_aside: u64,
    pub queues: Queues,
    /// Blocks that left the window since the trainers last looked.
    pub evicted: Vec<Rc<Block>>,
    /// Blocks that were planned only to be checked. Trainers that join together check the same.
    pub audit_blocks: Vec<Rc<Block>>,
    last_id: BlockId,
}

impl Store {
    pub fn new(window_bytes: u64) -> Self {
        Self {
            window: Window::new(window_bytes),
            usual_bytes: window_bytes,
            by_name: FxHashMap::default(),
            streams: StreamRows::default(),
            most_bytes: window_bytes,
            bytes_aside: 0,
            queues: Queues::default(),
            evicted: Vec::new(),
            audit_blocks: Vec::new(),
            last_id: 0,
        }
    }

    /// Plans a block that stays out of the window.
    pub fn plan(&mut self, task: TaskKind, lead: PeerId) -> Rc<Block> {
        self.plan_with(task, lead, false, None)
    }

    /// Plans a block whose task reads the rows of others.
    pub fn plan_on(&mut self, task: TaskKind, inputs: Vec<Claim>, lead: PeerId) -> Rc<Block> {
        let block = self.plan(task, lead);
        block.inputs.replace(inputs);
        block
    }

    /// See [`Block::avoids_pool`] and [`Block::failed_in`].
    pub fn plan_with(
        &mut self,
        task: TaskKind,
        lead: PeerId,
        avoids_pool: bool,
        failed_in: Option<PeerId>,
    ) -> Rc<Block> {
        let block = self.new_block(task, lead, avoids_pool);
        block.failed_in.set(failed_in);
        self.queues.add(&block);
        block
    }

    pub fn plan_in_lane(&mut self, task: TaskKind, lead: PeerId, lane: Lane) -> Rc<Block> {
        let block = self.new_block(task, lead, true);
        block.lane.get_or_init(|| lane);
        self.queues.add(&block);
        block
    }

    fn new_block(&mut self, task: TaskKind, lead: PeerId, avoids_pool: bool) -> Rc<Block> {
        self.last_id += 1;
        let block = Block::new(self.last_id, task, lead, avoids_pool);
        for Item { key, seed } in block.items() {
            tracing::trace!(block = block.id, lead, ?key, seed, "planned");
        }
        block
    }

    pub fn publish(&mut self, block: &Rc<Block>, expected_bytes: u64) {
        block.place.set(Some(self.window.end()));
        let evicted = self.window.push(block.clone(), block.weight(expected_bytes));
        self.forget(evicted);
    }

    /// Publishes a block whose rows are found by [`find`](Self::find).
    pub fn publish_by_name(&mut self, block: &Rc<Block>, names: Vec<u64>, expected_bytes: u64) {
        for (row, name) in (0..).zip(block.names.get_or_init(|| names)) {
            self.by_name.insert(*name, (Rc::downgrade(block), row));
        }
        self.publish(block, expected_bytes);
    }

    /// Publishes a prepared block whose rows are found through [`streams`](Self::streams).
    pub fn publish_stream(&mut self, block: &Rc<Block>, placing: Placing) {
        self.streams.insert(block, placing);
        self.publish(block, block.bytes());
    }

    pub fn find(&self, name: u64, key: &Key) -> Option<(Rc<Block>, u32)> {
        let (block, row) = self.by_name.get(&name)?;
        let block = block.upgrade()?;
        (block.items()[*row as usize].key == *key && block.offers(*row)).then_some((block, *row))
    }

    pub fn reweigh(&mut self, block: &Block, bytes: u64) {
        if let Some(place) = block.place.get() {
            let evicted = self.window.resize(place, block.weight(bytes));
            self.forget(evicted);
        }
    }

    /// Lets go of blocks before `cursor`. Their memory is then reused, which is much faster than
    /// filling a whole window with fresh pages that nobody will read.
    pub fn release_before(&mut self, cursor: Cursor) {
        let evicted = self.window.shrink(cursor, SPENT_BYTES);
        self.forget(evicted);
    }

    /// Shrinks the window to its usual size, but keeps the blocks from `cursor` on.
    pub fn release_growth_before(&mut self, cursor: Cursor) {
        let evicted = self.window.shrink(cursor, self.usual_bytes);
        self.forget(evicted);
    }

    pub fn limit_window(&mut self, usual_bytes: u64, most_bytes: u64) {
        (self.usual_bytes, self.most_bytes) = (usual_bytes, most_bytes);
        self.set_aside(self.bytes_aside);
    }

    /// Makes room within the window's limit for blocks that cannot be evicted.
    pub fn set_aside(&mut self, bytes: u64) {
        self.bytes_aside = bytes;
        let evicted = self.window.set_max_bytes(self.most_bytes.saturating_sub(bytes));
        self.forget(evicted);
    }

    /// Empties the window, whose rows can no longer be trusted.
    pub fn clear(&mut self) {
        self.audit_blocks.clear();
        let evicted = self.window.clear();
        self.forget(evicted);
    }

    /// Whether the window holds more than it would keep with nobody reading.
    pub fn can_shrink(&self) -> bool {
        self.window.bytes() > SPENT_BYTES
    }

    fn forget(&mut self, evicted: Vec<Rc<Block>>) {
        for block in evicted {
            block.place.set(None);
            self.streams.remove(&block);
            for name in block.names.get().into_iter().flatten() {
                let own = |(holder, _): &(Weak<Block>, u32)| holder.as_ptr() == Rc::as_ptr(&block);
                if self.by_name.get(name).is_some_and(own) {
                    self.by_name.remove(name);
                }
            }
            self.evicted.push(block);
        }
    }
}
