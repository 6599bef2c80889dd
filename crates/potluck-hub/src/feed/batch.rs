//! One batch, from the trainer's request until the trainer has copied it.

use potluck_core::{Error, Result};
use serde_bytes::ByteBuf;

use super::block::{Claim, Prepared, claims_of};
use super::peer::PeerId;
use super::store::Store;
use crate::protocol::{Cause, Failures, Item, Origin, RowCounts, TaskKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It waits for this many rows from the window.
    Open(usize),
    /// It waits for its lane of a shared stream.
    InLane,
    Preparing,
    /// It waits for substitutes.
    Failed,
    /// The trainer is reading its blocks.
    Sent,
}

#[derive(Debug)]
pub struct Batch {
    pub stage: Stage,
    pub claims: Vec<Claim>,
    /// The needs that it meets. A substitute stands for the index that failed.
    pub indices: Vec<u32>,
    /// Noted once its rows are prepared, if the trainer wants them.
    pub origins: Vec<Origin>,
    pub counts: RowCounts,
    collate_seed: u64,
    round: u32,
}

impl Batch {
    pub fn open(rows: usize, collate_seed: u64) -> Self {
        Self {
            stage: Stage::Open(rows),
            claims: Vec::new(),
            indices: Vec::new(),
            origins: Vec::new(),
            counts: RowCounts::default(),
            collate_seed,
            round: 0,
        }
    }

    pub fn fill(&mut self, claims: Vec<Claim>, trainer: PeerId) {
        for claim in &claims {
            let own = claim.block.lead == trainer;
            *(if own { &mut self.counts.misses } else { &mut self.counts.hits }) +=
                claim.rows.len() as u64;
        }
        (self.claims, self.stage) = (claims, Stage::Preparing);
    }

    pub fn answer(&mut self, claims: Vec<Claim>, counts: RowCounts) {
        (self.claims, self.counts, self.stage) = (claims, counts, Stage::Preparing);
    }

    pub fn is_prepared(&self) -> bool {
        self.stage == Stage::Preparing && self.claims.iter().all(|claim| claim.block.is_prepared())
    }

    pub fn is_collated(&self) -> bool {
        self.claims.iter().any(|claim| claim.block.is_private())
    }

    /// Gives the rows that failed in another trainer's worker to this trainer's own workers, and
    /// says whether there were any. Rows that were seeded together are all made again.
    pub fn retry_foreign_failures(
        &mut self,
        store: &mut Store,
        trainer: PeerId,
        seeds_together: bool,
    ) -> bool {
        let mut has_retried = false;
        for claim in std::mem::take(&mut self.claims) {
            let block = &claim.block;
            let failed: Vec<_> = match block.failed_in_other_than(trainer) {
                Some(_) => {
                    claim.rows.iter().filter(|row| seeds_together || !block.offers(**row)).collect()
                }
                None => Vec::new(),
            };
            if failed.is_empty() {
                self.claims.push(claim);
                continue;
            }
            has_retried = true;
            let mut plan =
                |task| store.plan_with(task, trainer, true, block.failed_in_other_than(trainer));
            match &block.task {
                TaskKind::Fetch { items, one_by_one, .. } if seeds_together => {
                    let task = TaskKind::Fetch {
                        items: items.clone(),
                        collate_seed: None,
                        one_by_one: *one_by_one,
                    };
                    self.claims.push(Claim::new(plan(task), claim.rows.clone()));
                }
                TaskKind::Fetch { items, .. } => {
                    let again = plan(TaskKind::fetch(
                        failed.iter().map(|row| items[**row as usize].clone()).collect(),
                    ));
                    let mut next = 0..;
                    self.claims.extend(claims_of(claim.rows.iter().map(|row| {
                        match block.offers(*row) {
                            true => (block.clone(), *row),
                            false => (again.clone(), next.next().unwrap_or_default()),
                        }
                    })));
                }
                &TaskKind::Endless { first_row, .. } => {
                    let task = TaskKind::Endless { rows: claim.rows.len() as u32, first_row };
                    self.claims.push(Claim::all_of(plan(task)));
                }
                other => self.claims.push(Claim::all_of(plan(other.clone()))),
            }
        }
        has_retried
    }

    /// One of the notes of the worker in whose lane it is.
    pub fn note(&self, which: fn(&Prepared) -> &ByteBuf) -> ByteBuf {
        let prepared = self.claims.first().and_then(|claim| claim.block.prepared.get());
        prepared.map(which).cloned().unwrap_or_default()
    }

    /// What went wrong with this batch's own rows.
    pub fn failures(&self) -> Option<Failures> {
        let (mut samples, mut position) = (Vec::new(), 0);
        let report = |cause| Failures {
            round: self.round,
            indices: self.indices.clone(),
            cause,
            lane_state: self.note(|prepared| &prepared.lane_state),
        };
        for claim in &self.claims {
            match claim.block.failure() {
                None => {}
                Some(Cause::Samples(failed)) => {
                    for (position, row) in (position..).zip(&claim.rows) {
                        if let Ok(found) = failed.binary_search_by_key(row, |(row, _)| *row) {
                            samples.push((position, failed[found].1.clone()));
                        }
                    }
                }
                Some(cause) => return Some(report(cause.clone())),
            }
            position += claim.rows.len() as u32;
        }
        (!samples.is_empty()).then(|| report(Cause::Samples(samples)))
    }

    /// Hands the rows to a collate task, whose block becomes the batch.
    pub fn collate(&mut self, store: &mut Store, trainer: PeerId) {
        let inputs = std::mem::take(&mut self.claims);
        let block = store.plan_on(TaskKind::Collate { seed: self.collate_seed }, inputs, trainer);
        self.claims = vec![Claim::all_of(block)];
    }

    /// Substitutes stay out of the window, because they are not a random draw from anyone's needs
    /// and would bias the order of a trainer that took them.
    pub fn substitute(
        &mut self,
        substitutes: Vec<(u32, Item)>,
        store: &mut Store,
        trainer: PeerId,
    ) -> Result<()> {
        let rows =
            self.claims.iter().flat_map(|c| c.rows.iter().map(|row| (c.block.clone(), *row)));
        let mut rows: Vec<_> = rows.collect();
        let unfit = || Error::invalid("these substitutes fit no failed batch");
        let fits = substitutes.iter().all(|(position, _)| (*position as usize) < rows.len());
        if self.stage != Stage::Failed || substitutes.is_empty() || !fits {
            return Err(unfit());
        }
        self.stage = Stage::Preparing;
        // A substitute that fails too stands for a sample that is counted already.
        self.counts.skipped += if self.round == 0 { substitutes.len() as u64 } else { 0 };
        self.round += 1;

        if let TaskKind::Fetch { items, collate_seed: collate_seed @ Some(_), .. } = &rows[0].0.task
        {
            // A task that also collates has kept nothing, so all of it is done again.
            let mut items = items.clone();
            for (position, item) in substitutes {
                *items.get_mut(position as usize).ok_or_else(unfit)? = item;
            }
            let task = TaskKind::Fetch { items, collate_seed: *collate_seed, one_by_one: true };
            self.claims = vec![Claim::all_of(store.plan(task, trainer))];
        } else {
            let (positions, items): (Vec<_>, _) = substitutes.into_iter().unzip();
            let task = TaskKind::Fetch { items, collate_seed: None, one_by_one: true };
            let block = store.plan_with(task, trainer, true, None);
            for (row, position) in (0..).zip(positions) {
                rows[position as usize] = (block.clone(), row);
            }
            self.claims = claims_of(rows);
        }
        Ok(())
    }
}
