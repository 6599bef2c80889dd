//! Finds a stream's rows in the window.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use crate::feed::block::{Block, Claim};
use crate::protocol::{LaneName, StreamBatch};

/// Two suppliers with different batch sizes leave blocks that overlap. So the block that ends first
/// after a row need not hold it, and this many are tried.
const OVERLAPS: usize = 8;

/// How often the feed had found a changed file at two moments. A worker may keep a file in memory
/// from its start, or open it again for each pass, so lanes must agree in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileChanges {
    pub before_workers: u32,
    pub before_pass: u32,
}

/// Only lanes with the same key use each other's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneKey {
    pub file_changes: FileChanges,
    pub name: LaneName,
}

/// Which rows of which lane a block holds.
#[derive(Clone, Copy, Debug)]
pub struct Placing {
    pub key: LaneKey,
    pub first: u64,
    pub rows: u32,
    pub is_last: bool,
}

impl Placing {
    /// A last block also answers for the rows that do not exist.
    fn index(&self) -> (LaneKey, u64, u64) {
        (self.key, if self.is_last { u64::MAX } else { self.end() }, self.first)
    }

    fn end(&self) -> u64 {
        self.first.saturating_add(self.rows.into())
    }
}

/// The blocks by their lane, their end and their first row.
#[derive(Debug, Default)]
pub struct StreamRows(BTreeMap<(LaneKey, u64, u64), Weak<Block>>);

impl StreamRows {
    pub fn insert(&mut self, block: &Rc<Block>, placing: Placing) {
        self.0.insert(block.placing.get_or_init(|| placing).index(), Rc::downgrade(block));
    }

    pub fn remove(&mut self, block: &Rc<Block>) {
        if let Some(index) = block.placing.get().map(Placing::index)
            && self.0.get(&index).is_some_and(|known| known.as_ptr() == Rc::as_ptr(block))
        {
            self.0.remove(&index);
        }
    }

    /// The rows of a batch, or else the number of the first that is missing.
    pub fn find(&self, key: LaneKey, batch: StreamBatch) -> Result<Vec<Claim>, u64> {
        let (mut claims, mut row) = (Vec::new(), batch.first);
        while row < batch.end() {
            let (block, placing) = self.holder(key, row).ok_or(row)?;
            let end = placing.end().min(batch.end());
            claims.push(Claim::new(
                block,
                (row..end).map(|at| (at - placing.first) as u32).collect(),
            ));
            row = if placing.is_last { batch.end() } else { end };
        }
        Ok(claims)
    }

    fn holder(&self, key: LaneKey, row: u64) -> Option<(Rc<Block>, Placing)> {
        let later = self.0.range((key, row + 1, 0)..=(key, u64::MAX, u64::MAX)).take(OVERLAPS);
        later.filter_map(|(_, block)| block.upgrade()).find_map(|block| {
            let placing = *block.placing.get()?;
            (placing.first <= row).then_some((block, placing))
        })
    }
}
