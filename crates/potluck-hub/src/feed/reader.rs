//! One trainer's way through the window, under `order="any"` and `"latest"`.
//!
//! The cursor only moves forward, so no prepared copy is taken twice. An index is in the
//! needs or in exactly one claim, so a pass is exact.

use std::collections::VecDeque;
use std::rc::Rc;

use potluck_core::planner::Needs;
use potluck_core::window::{Cursor, Window};

use super::block::{Block, BlockId, Claim, Job};

#[derive(Debug, Default)]
pub struct Reader {
    pub needs: Needs,
    /// The needs to go on with when these are met.
    later: VecDeque<Needs>,
    /// The last block that it claimed for needs that are met. Such claims are never given up,
    /// or their rows would come after those of the present needs.
    last_of_earlier_needs: BlockId,
    /// Set once the trainer asks for rows of an endless stream.
    pub endless: bool,
    /// Just past the last block that it took rows from.
    pub cursor: Cursor,
    /// Just past the last block that it looked at. Blocks in between held nothing for the
    /// present needs, but may for the next.
    looked_at: Cursor,
    pub claims: VecDeque<Claim>,
    pub claimed_rows: usize,
    /// The number of the stream's row after the last one that went into a batch.
    next_row: Option<u64>,
}

impl Reader {
    pub fn at(cursor: Cursor) -> Self {
        Self { cursor, ..Self::default() }
    }

    pub fn begin(&mut self, needs: VecDeque<Needs>) {
        *self = Self { later: needs, next_row: self.next_row, ..Self::at(self.cursor) };
    }

    /// The oldest place in the window that it has a use for. An endless stream is kept whole,
    /// and under `order="fixed"` the cursor never moves.
    pub fn oldest_wanted(&self) -> Cursor {
        let claimed = self.claims.iter().find_map(|claim| claim.block.place.get());
        if self.endless { 0 } else { claimed.unwrap_or(self.cursor) }
    }

    pub fn lacks_rows(&self) -> bool {
        self.endless || !self.needs.is_empty()
    }

    /// Claims the rows that it lacks, until it has `limit` or is at the window's end.
    pub fn read(&mut self, window: &Window<Rc<Block>>, limit: usize) {
        self.looked_at = self.looked_at.max(self.cursor);
        loop {
            while self.needs.is_empty()
                && let Some(needs) = self.later.pop_front()
            {
                (self.needs, self.looked_at) = (needs, self.cursor);
                self.last_of_earlier_needs = self.claims.back().map_or(0, |claim| claim.block.id);
            }
            if self.claimed_rows >= limit || !self.lacks_rows() {
                return;
            }
            let Some(block) = window.read(&mut self.looked_at) else { return };
            let mut takes = |row: &u32| {
                block.offers(*row)
                    && (self.endless || block.index(*row).is_some_and(|i| self.needs.remove(i)))
            };
            let rows: Vec<u32> = (0..block.samples()).filter(&mut takes).collect();
            if !rows.is_empty() {
                self.cursor = self.looked_at;
                self.claimed_rows += rows.len();
                self.claims.push_back(Claim::new(block.clone(), rows));
            }
        }
    }

    /// A claim on one row keeps its whole block in memory. So when a block is evicted, the claim
    /// on it is released and its rows are needed again, unless it covers half the block and
    /// begins within the next `soon` rows. That bounds what a trainer holds outside the window.
    pub fn release_evicted(&mut self, evicted: &Block, soon: usize) {
        let place = self.claims.iter().position(|claim| claim.block.id == evicted.id);
        let Some(place) = place.filter(|_| evicted.id > self.last_of_earlier_needs) else { return };
        let ahead: usize = self.claims.iter().take(place).map(|claim| claim.rows.len()).sum();
        let is_sparse = self.claims[place].rows.len() * 2 < evicted.items().len();
        if (is_sparse || ahead >= soon)
            && let Some(claim) = self.claims.remove(place)
        {
            self.claimed_rows -= claim.rows.len();
            let indices = claim.rows.iter().filter_map(|row| evicted.index(*row));
            indices.for_each(|index| self.needs.insert(index));
        }
    }

    /// The oldest `count` rows, if that many are claimed, and how many rows of an endless
    /// stream were passed over on the way.
    pub fn take(&mut self, count: usize) -> Option<(Vec<Claim>, u64)> {
        self.claimed_rows = self.claimed_rows.checked_sub(count)?;
        let (mut taken, mut skipped, mut lacking) = (Vec::new(), 0, count);
        while lacking > 0 {
            let mut claim = self.claims.pop_front()?;
            if claim.rows.len() > lacking {
                let rest = claim.rows.split_off(lacking);
                self.claims.push_front(Claim::new(claim.block.clone(), rest));
            }
            if let Job::Endless { first_row, .. } = claim.block.job {
                let start = first_row + u64::from(claim.rows[0]);
                skipped += start - self.next_row.unwrap_or(start);
                self.next_row = Some(start + claim.rows.len() as u64);
            }
            lacking -= claim.rows.len();
            taken.push(claim);
        }
        Some((taken, skipped))
    }
}
