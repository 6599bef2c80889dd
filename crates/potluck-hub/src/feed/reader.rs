//! One trainer's way through the window, wherever the hub picks the rows.
//!
//! The cursor only moves forward, so no prepared copy is taken twice. An index is in the
//! needs or in exactly one claim, so a pass is exact.

use std::collections::VecDeque;
use std::rc::Rc;

use potluck_core::planner::Needs;
use potluck_core::window::Cursor;
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::block::{Block, BlockId, Claim, Taker};
use super::members::{Members, Union};
use super::store::Store;
use crate::protocol::TaskKind;

#[derive(Debug)]
pub struct Reader {
    pub taker: Taker,
    pub members: Members,
    /// Just past the last block that it took rows from.
    pub cursor: Cursor,
    /// The last block that it took rows from, in the window or not.
    pub last_taken: BlockId,
    /// The number of the stream's row after the last one that went into a batch.
    next_row: Option<u64>,
    pub pass: Reading,
}

/// The part of a reader that begins anew with each pass.
#[derive(Debug, Default)]
pub struct Reading {
    /// They include indices outside the trainer's members, which it only passes over.
    pub needs: Needs,
    /// The needs to go on with when these are met.
    later: VecDeque<Needs>,
    /// The union of all trainers' indices, if the needs were widened to it. See `members.rs`.
    union: Option<Union>,
    /// True if it reads so few of the union's indices that blocks are planned for it alone.
    pub is_apart: bool,
    /// The last block that it claimed for needs that are met. Such claims are never given up,
    /// or their rows would come after those of the present needs.
    last_of_earlier_needs: BlockId,
    /// Set once the trainer asks for whichever rows come next.
    pub takes_all: bool,
    /// Just past the last block that it looked at. Blocks in between held nothing for the
    /// present needs, but may for the next.
    looked_at: Cursor,
    /// Each claim, with the indices that were passed over on the way to it.
    claims: VecDeque<(Claim, Vec<u32>)>,
    passed_over: Vec<u32>,
    pub claimed_rows: usize,
}

impl Reader {
    pub fn new(taker: Taker, members: Members, cursor: Cursor) -> Self {
        Self { taker, members, cursor, last_taken: 0, next_row: None, pass: Reading::default() }
    }

    pub fn begin<'a>(&mut self, bitmaps: impl Iterator<Item = &'a [u8]>) {
        let later = bitmaps.map(|bitmap| self.members.needs(bitmap)).collect();
        self.pass = Reading { later, ..Reading::default() };
        self.next_needs();
    }

    /// Extends the pass to the indices of `union` that it does not cover yet. It lacks the same
    /// share of them as of the rest. Readers that get one `salt` lack the same ones, as far as
    /// their shares allow, so that blocks can still serve them all.
    pub fn widen(&mut self, union: &Union, salt: u64) {
        let pass = &mut self.pass;
        pass.is_apart |= self.members.is_small_part_of(union);
        let covered = pass.union.as_ref().map_or(self.members.len(), |known| known.len());
        if pass.is_apart || pass.needs.is_empty() || self.members.len() == union.len() {
            return;
        }
        let known = pass.union.replace(union.clone());
        let mut stages: Vec<_> = std::iter::once(&mut pass.needs).chain(&mut pass.later).collect();
        let shares: Vec<_> = stages.iter().map(|s| s.len() as f64 / covered as f64).collect();
        let mut members = self.members.iter().peekable();
        for index in union.iter() {
            while members.next_if(|member| *member < index).is_some() {}
            if members.peek() == Some(&index) || known.as_ref().is_some_and(|k| k.contains(index)) {
                continue;
            }
            let mut place = (hash(&index.to_le_bytes(), salt) >> 11) as f64 / (1u64 << 53) as f64;
            for (stage, share) in stages.iter_mut().zip(&shares) {
                if (0.0..*share).contains(&place) {
                    stage.insert(index);
                }
                place -= share;
            }
        }
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.pass.claims.iter().map(|(claim, _)| claim)
    }

    /// The oldest place in the window that it has a use for. Under `order="fixed"` the cursor
    /// never moves.
    pub fn oldest_wanted(&self) -> Cursor {
        self.claims().find_map(|claim| claim.block.place.get()).unwrap_or(self.cursor)
    }

    pub fn lacks_rows(&self) -> bool {
        self.pass.takes_all || !self.pass.needs.is_empty()
    }

    /// Whether it would claim this index now.
    pub fn wants(&self, index: u32) -> bool {
        self.pass.needs.contains(index) && self.members.contains(index)
    }

    /// The rows of a block that it would claim now.
    pub fn rows_wanted(&self, block: &Block) -> Vec<u32> {
        let is_wanted = |row: &u32| block.index(*row).is_some_and(|index| self.wants(index));
        (0..block.samples()).filter(|row| self.pass.takes_all || is_wanted(row)).collect()
    }

    fn next_needs(&mut self) {
        let pass = &mut self.pass;
        while pass.needs.is_empty()
            && let Some(needs) = pass.later.pop_front()
        {
            (pass.needs, pass.looked_at) = (needs, self.cursor);
            pass.last_of_earlier_needs = pass.claims.back().map_or(0, |(claim, _)| claim.block.id);
            pass.passed_over.clear();
        }
    }

    /// Claims the rows that it lacks, until it has `limit` or is at the window's end.
    pub fn read(&mut self, store: &mut Store, limit: usize) {
        self.pass.looked_at = self.pass.looked_at.max(self.cursor);
        while self.pass.claimed_rows < limit
            && self.lacks_rows()
            && let Some(block) = store.window.read(&mut self.pass.looked_at).cloned()
        {
            if self.claim(&block) {
                self.cursor = self.pass.looked_at;
                store.queues.add(&block);
                self.next_needs();
            }
        }
    }

    /// Claims a block that was drawn for this reader alone, and strikes off the `others` drawn.
    pub fn claim_own(&mut self, block: Option<&Rc<Block>>, others: &[u32]) {
        others.iter().for_each(|index| _ = self.pass.needs.remove(*index));
        block.map(|block| self.claim(block));
        self.next_needs();
    }

    /// Returns whether the block met any of its needs.
    fn claim(&mut self, block: &Rc<Block>) -> bool {
        let (pass, mut rows) = (&mut self.pass, Vec::new());
        let needed = pass.needs.len();
        let is_offered = |row: &u32| block.offers(*row) && block.is_open_to(self.taker, *row);
        for row in (0..block.samples()).filter(is_offered) {
            match block.index(row) {
                _ if pass.takes_all => rows.push(row),
                Some(index) if !pass.needs.remove(index) => {}
                Some(index) if self.members.contains(index) => rows.push(row),
                index => pass.passed_over.extend(index),
            }
        }
        if rows.is_empty() {
            return pass.needs.len() < needed;
        }
        block.mark_taken(self.taker, rows.clone());
        (self.last_taken, pass.claimed_rows) = (block.id, pass.claimed_rows + rows.len());
        let passed_over = std::mem::take(&mut pass.passed_over);
        pass.claims.push_back((Claim::new(block.clone(), rows), passed_over));
        true
    }

    /// A claim on one row keeps its whole block in memory. So when a block is evicted, the claim
    /// on it is released and its rows are needed again, unless it covers half the block and
    /// begins within the next `soon` rows. That bounds what a trainer holds outside the window.
    pub fn release_evicted(&mut self, evicted: &Block, soon: usize) {
        let place = self.claims().position(|claim| claim.block.id == evicted.id);
        let is_present = evicted.id > self.pass.last_of_earlier_needs;
        let Some(place) = place.filter(|_| is_present) else { return };
        let ahead: usize = self.claims().take(place).map(|claim| claim.rows.len()).sum();
        let pass = &mut self.pass;
        let is_sparse = pass.claims[place].0.rows.len() * 2 < evicted.items().len();
        if (is_sparse || ahead >= soon)
            && let Some((claim, passed_over)) = pass.claims.remove(place)
        {
            pass.claimed_rows -= claim.rows.len();
            let indices = claim.rows.iter().filter_map(|row| evicted.index(*row));
            // The indices that it passed over are needed again too. Otherwise its own would make
            // up too much of its needs, and the blocks drawn from them would be biased.
            let indices = indices.chain(passed_over).filter(|_| !pass.takes_all);
            indices.for_each(|index| pass.needs.insert(index));
        }
    }

    /// The oldest `count` rows, if that many are claimed, and how many rows of an endless
    /// stream were passed over on the way.
    pub fn take(&mut self, count: usize) -> Option<(Vec<Claim>, u64)> {
        let pass = &mut self.pass;
        pass.claimed_rows = pass.claimed_rows.checked_sub(count)?;
        let (mut taken, mut skipped, mut lacking) = (Vec::new(), 0, count);
        while lacking > 0 {
            let (mut claim, passed_over) = pass.claims.pop_front()?;
            if claim.rows.len() > lacking {
                let rest = claim.rows.split_off(lacking);
                pass.claims.push_front((Claim::new(claim.block.clone(), rest), passed_over));
            }
            if let TaskKind::Endless { first_row, .. } = claim.block.task {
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
