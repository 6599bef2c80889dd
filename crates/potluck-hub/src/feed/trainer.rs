//! The hub's view of one trainer: its requests, and how they become deliveries.

use std::collections::BTreeMap;

use potluck_core::planner::Needs;
use potluck_core::window::Cursor;
use potluck_core::{Error, Result};

use super::PeerId;
use super::batch::{Batch, Stage};
use super::block::{Block, Claim, Job, claims_of};
use super::costs::Costs;
use super::reader::Reader;
use super::store::Store;
use crate::protocol::{
    BatchId, Collation, Delivery, Item, Join, MAX_BATCH_ROWS, MAX_PREFETCH, Pass, Request,
    RowCounts, ToTrainer, Want,
};

/// After this many batches that were ready when asked for, workers are not a trainer's limit.
const WELL_FED_AFTER: usize = 8;

#[derive(Debug)]
pub struct Trainer {
    id: PeerId,
    pub pid: u32,
    pub lends_only: bool,
    pub reader: Reader,
    pub batches: BTreeMap<BatchId, Batch>,
    collation: Collation,
    indivisible: bool,
    /// The rows that its open batches wait for.
    pub open_rows: usize,
    /// The size of its largest batch in this pass.
    pub batch_rows: usize,
    /// The batch that its training loop waits for, if it has said so.
    pub awaited: Option<BatchId>,
    pub counts: RowCounts,
    /// How many batches it was sent since one last had to wait.
    prompt_batches: usize,
}

impl Trainer {
    pub fn new(id: PeerId, join: &Join, cursor: Cursor) -> Self {
        let (batches, collation, indivisible, open_rows, batch_rows, awaited, counts) =
            Default::default();
        let reader = Reader::at(cursor);
        Self {
            id,
            pid: join.pid,
            lends_only: join.lends_only,
            reader,
            batches,
            collation,
            indivisible,
            open_rows,
            batch_rows,
            awaited,
            counts,
            prompt_batches: 0,
        }
    }

    pub fn begin(&mut self, pass: &Pass) {
        self.batches.retain(|_, batch| batch.stage == Stage::Sent);
        self.reader.begin(pass.needs.iter().map(|bitmap| Needs::from_bitmap(bitmap)).collect());
        (self.collation, self.indivisible) = (pass.collation, pass.indivisible);
        (self.open_rows, self.batch_rows, self.awaited) = (0, 0, None);
    }

    pub fn request(
        &mut self,
        id: BatchId,
        Request { want, collate_seed }: Request,
        store: &mut Store,
        costs: &Costs,
    ) -> Result<()> {
        let rows = match &want {
            Want::Any(rows) | Want::Latest(rows) | Want::Stream { rows, .. } => *rows as usize,
            Want::Fixed(items) => items.len(),
        };
        if rows > MAX_BATCH_ROWS {
            return Err(Error::invalid(format!("batch_size {rows} is over {MAX_BATCH_ROWS}")));
        }
        if self.batches.len() >= MAX_PREFETCH || self.batches.contains_key(&id) {
            return Err(Error::invalid(format!("batch {id} is one request too many")));
        }
        self.batch_rows = self.batch_rows.max(rows);
        let mut batch = Batch::open(rows, collate_seed);
        let fused = self.collation == Collation::Fused;
        match want {
            Want::Any(_) | Want::Latest(_) => {
                self.reader.endless = matches!(want, Want::Latest(_));
                self.open_rows += rows;
            }
            Want::Fixed(items) if fused => {
                let job = Job::Fetch { items, collate_seed: Some(collate_seed) };
                batch.fill(vec![Claim::all_of(store.plan(job, self.id))], self.id);
            }
            Want::Fixed(items) => batch.fill(self.find_or_plan(items, store, costs), self.id),
            Want::Stream { worker, rows, pass } => {
                let job = Job::Stream { worker, rows, collate: fused, pass };
                batch.fill(vec![Claim::all_of(store.plan(job, self.id))], self.id);
            }
        }
        self.batches.insert(id, batch);
        Ok(())
    }

    fn find_or_plan(&self, items: Vec<Item>, store: &mut Store, costs: &Costs) -> Vec<Claim> {
        let mut rows: Vec<_> = items.iter().map(|item| store.find(item)).collect();
        let missing: Vec<_> =
            (0..rows.len()).filter(|position| rows[*position].is_none()).collect();
        let window_bytes = store.window.max_bytes();
        let at_once =
            if self.indivisible { usize::MAX } else { costs.block_rows(rows.len(), window_bytes) };
        for positions in missing.chunks(at_once) {
            let items = positions.iter().map(|position| items[*position].clone()).collect();
            let block = store.plan(Job::Fetch { items, collate_seed: None }, self.id);
            if window_bytes > 0 {
                store.publish_by_seed(&block, costs.bytes(block.samples()));
            }
            for (row, position) in (0..).zip(positions) {
                rows[*position] = Some((block.clone(), row));
            }
        }
        claims_of(rows.into_iter().flatten())
    }

    /// Claims rows from the window for its open batches, and `spare` rows more.
    pub fn read(&mut self, store: &Store, spare: usize) {
        self.reader.read(&store.window, self.open_rows + spare);
        if self.open_rows == 0 {
            return;
        }
        for batch in self.batches.values_mut() {
            let Stage::Open(rows) = batch.stage else { continue };
            let Some((claims, skipped)) = self.reader.take(rows) else { break };
            self.open_rows -= rows;
            let indices =
                claims.iter().flat_map(|c| c.rows.iter().filter_map(|r| c.block.index(*r)));
            batch.indices = indices.collect();
            batch.counts.skipped = skipped;
            batch.fill(claims, self.id);
        }
    }

    /// How many rows it has claimed beyond its requests. Negative if it is short.
    pub fn surplus(&self) -> isize {
        self.reader.claimed_rows as isize - self.open_rows as isize
    }

    /// Moves on every batch whose blocks are prepared, and returns the counts of those sent.
    pub fn deliver(
        &mut self,
        store: &mut Store,
        prepared: u64,
        mut send: impl FnMut(ToTrainer),
    ) -> RowCounts {
        let mut sent = RowCounts::default();
        for (id, batch) in self.batches.iter_mut().filter(|(_, batch)| batch.is_prepared()) {
            if let Some(failures) = batch.failures() {
                batch.stage = Stage::Failed;
                send(ToTrainer::Failed(*id, failures));
            } else if self.collation == Collation::Separate && !batch.is_collated() {
                batch.collate(store, self.id);
                continue;
            } else {
                batch.stage = Stage::Sent;
                sent += batch.counts;
                self.prompt_batches += 1;
                let parts = batch.claims.iter().filter_map(Claim::part).collect();
                let (indices, counts) = (std::mem::take(&mut batch.indices), batch.counts);
                let (cursor, window_bytes) = (self.reader.cursor, store.window.bytes());
                let delivery = Delivery { parts, indices, counts, cursor, prepared, window_bytes };
                send(ToTrainer::Batch(*id, delivery));
            }
            self.awaited = self.awaited.filter(|awaited| awaited != id);
        }
        if self.batches.values().any(|batch| batch.stage != Stage::Sent) {
            self.prompt_batches = 0;
        }
        self.counts += sent;
        sent
    }

    pub fn is_well_fed(&self) -> bool {
        self.prompt_batches >= WELL_FED_AFTER
    }

    pub fn release(&mut self, id: BatchId) {
        if let Some(Batch { stage: Stage::Open(rows), .. }) = self.batches.remove(&id) {
            self.open_rows -= rows;
        }
    }

    /// Whether its training loop waits for a batch that is still to be prepared.
    pub fn is_waiting(&self) -> bool {
        let awaited = self.awaited.and_then(|id| self.batches.get(&id));
        awaited.is_some_and(|batch| matches!(batch.stage, Stage::Open(_) | Stage::Preparing))
    }

    /// Its claims, in the order in which it will use them.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.batches.values().flat_map(|batch| &batch.claims).chain(&self.reader.claims)
    }

    pub fn has_claim_on(&self, block: &Block) -> bool {
        self.claims().any(|claim| claim.block.id == block.id)
    }
}
