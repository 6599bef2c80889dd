//! Finds a stream's rows in the window.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use super::block::{Block, Claim};
use super::stream_placing::{LaneKey, Placing};
use crate::protocol::StreamBatch;

/// Two suppliers with different batch sizes leave blocks that overlap. So the block that ends first
/// after a row need not hold it, and this many are tried.
const OVERLAPS: usize = 8;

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
