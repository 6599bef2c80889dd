//! The hub's view of one trainer: its requests, and how they become deliveries.

use std::collections::BTreeMap;

use potluck_core::planner::Needs;
use potluck_core::window::Cursor;
use potluck_core::{Error, Result};

use super::PeerId;
use super::batch::{Batch, Stage};
use super::block::{Claim, Job, claims_of};
use super::costs::Costs;
use super::reader::Reader;
use super::store::Store;
use crate::protocol::{
    BatchId, Collation, Delivery, Item, Join, MAX_BATCH_ROWS, MAX_PREFETCH, Origin, Pass, Request,
    RowCounts, ToTrainer, Want,
};

/// After this many batches that were ready when asked for, workers are not a trainer's limit.
const PROMPT_BATCHES: usize = 8;

#[derive(Debug)]
pub struct Trainer {
    id: PeerId,
    pub pid: u32,
    pub job: u64,
    pub lends_only: bool,
    pub has_had_company: bool,
    span: tracing::Span,
    pub reader: Reader,
    pub batches: BTreeMap<BatchId, Batch>,
    /// The settings of its pass, without the needs.
    pass: Pass,
    /// The rows that its open batches wait for.
    pub open_rows: usize,
    /// The size of its largest batch in this pass.
    pub batch_rows: usize,
    pub counts: RowCounts,
    /// How many batches it was sent since one last had to wait.
    prompt_batches: usize,
}

impl Trainer {
    pub fn new(id: PeerId, join: &Join, cursor: Cursor) -> Self {
        Self {
            id,
            pid: join.pid,
            job: join.job,
            lends_only: join.lends_only,
            has_had_company: false,
            span: tracing::info_span!("trainer", id, pid = join.pid),
            reader: Reader::at(cursor),
            batches: BTreeMap::new(),
            pass: Pass::default(),
            open_rows: 0,
            batch_rows: 0,
            counts: RowCounts::default(),
            prompt_batches: 0,
        }
    }

    pub fn begin(&mut self, mut pass: Pass) {
        tracing::debug!(parent: &self.span, pass.own_order, "began a pass");
        self.batches.retain(|_, batch| batch.stage == Stage::Sent);
        self.reader.begin(pass.needs.drain(..).map(|bitmap| Needs::from_bitmap(&bitmap)).collect());
        (self.pass, self.open_rows, self.batch_rows) = (pass, 0, 0);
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
            Want::Recorded(origins) => origins.iter().map(|origin| origin.items.len()).sum(),
        };
        if rows > MAX_BATCH_ROWS {
            return Err(Error::invalid(format!("batch_size {rows} is over {MAX_BATCH_ROWS}")));
        }
        if self.batches.len() >= MAX_PREFETCH || self.batches.contains_key(&id) {
            return Err(Error::invalid(format!("batch {id} is one request too many")));
        }
        self.batch_rows = self.batch_rows.max(rows);
        let mut batch = Batch::open(rows, collate_seed);
        let fused = self.pass.collation == Collation::Fused;
        match want {
            Want::Any(_) | Want::Latest(_) => {
                self.reader.endless = matches!(want, Want::Latest(_));
                self.open_rows += rows;
            }
            Want::Fixed(items) if fused => {
                let job = Job::Fetch { items, collate_seed: Some(collate_seed), one_by_one: false };
                batch.fill(vec![Claim::all_of(store.plan(job, self.id))], self.id);
            }
            Want::Fixed(items) => batch.fill(self.find_or_plan(items, store, costs), self.id),
            Want::Recorded(origins) => {
                let plan = |Origin { items, rows }| {
                    let (all, one_by_one) = (0..items.len() as u32, rows.is_none());
                    if rows.iter().flatten().any(|row| !all.contains(row)) {
                        return Err(Error::invalid("a recorded batch names a row that it lacks"));
                    }
                    let collate_seed = fused.then_some(collate_seed);
                    let block = store.plan(Job::Fetch { items, collate_seed, one_by_one }, self.id);
                    Ok(Claim::new(block, rows.unwrap_or_else(|| all.collect())))
                };
                batch.fill(origins.into_iter().map(plan).collect::<Result<_>>()?, self.id);
            }
            Want::Stream { worker, rows, pass } => {
                let job = Job::Stream { worker, rows, collate: fused, pass };
                batch.fill(vec![Claim::all_of(store.plan(job, self.id))], self.id);
            }
        }
        self.batches.insert(id, batch);
        Ok(())
    }

    fn find_or_plan(&mut self, items: Vec<Item>, store: &mut Store, costs: &Costs) -> Vec<Claim> {
        let mut rows: Vec<_> = items.iter().map(|item| store.find(item)).collect();
        let missing: Vec<_> =
            (0..rows.len()).filter(|position| rows[*position].is_none()).collect();
        let window_bytes = store.window.max_bytes();
        let at_once = if self.pass.seeds_together {
            usize::MAX
        } else {
            costs.block_rows(rows.len(), window_bytes)
        };
        for positions in missing.chunks(at_once) {
            let items = positions.iter().map(|position| items[*position].clone()).collect();
            let block =
                store.plan(Job::Fetch { items, collate_seed: None, one_by_one: false }, self.id);
            if window_bytes > 0 && self.pass.own_order {
                // A job that joins later can use these rows, and this one must not read them again.
                store.publish(&block, costs.bytes(block.samples()));
                self.reader.cursor = store.window.end();
            } else if window_bytes > 0 {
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
        let (mut sent, span) = (RowCounts::default(), &self.span);
        for (id, batch) in self.batches.iter_mut().filter(|(_, batch)| batch.is_prepared()) {
            if let Some(failures) = batch.failures() {
                tracing::debug!(parent: span, batch = id, "failed");
                batch.stage = Stage::Failed;
                send(ToTrainer::Failed(*id, failures));
                continue;
            }
            for claim in batch.claims.iter().filter(|claim| !claim.block.items().is_empty()) {
                for Item { key, seed } in claim.items() {
                    let block = claim.block.id;
                    tracing::trace!(parent: span, batch = id, block, ?key, seed, "delivered");
                }
                if self.pass.wants_origins {
                    batch.origins.push(claim.origin(self.pass.seeds_together));
                }
            }
            if self.pass.collation == Collation::Separate && !batch.is_collated() {
                batch.collate(store, self.id);
                continue;
            }
            batch.stage = Stage::Sent;
            sent += batch.counts;
            self.prompt_batches += 1;
            let delivery = Delivery {
                parts: batch.claims.iter().filter_map(Claim::part).collect(),
                indices: std::mem::take(&mut batch.indices),
                origins: std::mem::take(&mut batch.origins),
                counts: batch.counts,
                cursor: self.reader.cursor,
                prepared,
                window_bytes: store.window.bytes(),
            };
            send(ToTrainer::Batch(*id, delivery));
        }
        if self.batches.values().any(|batch| batch.stage != Stage::Sent) {
            self.prompt_batches = 0;
        }
        self.counts += sent;
        sent
    }

    pub fn never_waits(&self) -> bool {
        self.prompt_batches >= PROMPT_BATCHES
    }

    pub fn release(&mut self, id: BatchId) {
        if let Some(Batch { stage: Stage::Open(rows), .. }) = self.batches.remove(&id) {
            self.open_rows -= rows;
        }
    }

    /// Its claims, in the order in which it will use them.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.batches.values().flat_map(|batch| &batch.claims).chain(&self.reader.claims)
    }
}
