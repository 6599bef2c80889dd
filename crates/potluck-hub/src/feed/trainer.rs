//! The hub's view of one trainer: its requests, and how they become deliveries.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use potluck_core::window::Cursor;
use potluck_core::{Error, Result};

use super::admission::Audit;
use super::batch::{Batch, Stage};
use super::block::{Block, Claim, Taker, claims_of};
use super::costs::Costs;
use super::lag::Lag;
use super::members::{Members, Union};
use super::peer::PeerId;
use super::reader::Reader;
use super::replacement::ReplacementSampler;
use super::store::Store;
use super::stream_lane::StreamLanes;
use crate::protocol::{
    BatchId, Collation, Delivery, Item, Join, MAX_BATCH_ROWS, MAX_PREFETCH, Origin, PassSettings,
    Profile, Request, RequestKind, RowCounts, TaskId, TaskKind, ToTrainer,
};

/// After this many batches that were ready when asked for, workers are not a trainer's limit.
const PROMPT_BATCHES: usize = 8;
/// The window is not kept for a trainer that has asked for nothing for this long.
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// In fixed order or on a stream, the window is the only way to share with a job that comes later.
const IDLE_AFTER_IN_COMPANY: Duration = Duration::from_secs(120);

/// The checks of files that one trainer's present pass waits for. See `files.rs`.
#[derive(Debug, Default)]
pub struct FileChecks {
    pub pending: Vec<Claim>,
    /// The last task that was given out before the pass. The notes of such a task may still come.
    pub last_earlier_task: TaskId,
}

#[derive(Debug)]
pub struct Trainer {
    id: PeerId,
    pub pid: u32,
    pub lends_only: bool,
    pub profile: Profile,
    pub sampler: Option<ReplacementSampler>,
    pub audit: Audit,
    pub file_checks: FileChecks,
    pub has_had_company: bool,
    pub is_idle: bool,
    pub lag: Option<Lag>,
    last_active: Duration,
    span: tracing::Span,
    pub reader: Reader,
    pub streams: StreamLanes,
    /// Requests that have not been taken up, because they are new or wait for its admission.
    requests: BTreeMap<BatchId, Request>,
    pub batches: BTreeMap<BatchId, Batch>,
    /// The settings of its pass, without the needs.
    pass: PassSettings,
    /// The rows that its open batches wait for.
    pub open_rows: usize,
    /// The size of its largest batch in this pass.
    pub batch_rows: usize,
    pub counts: RowCounts,
    /// How many batches it was sent since one last had to wait.
    prompt_batches: usize,
}

fn rows_of(kind: &RequestKind) -> usize {
    match kind {
        RequestKind::Any(rows) | RequestKind::Latest(rows) | RequestKind::Stream { rows, .. } => {
            *rows as usize
        }
        RequestKind::Fixed(items) | RequestKind::Named { items, .. } => items.len(),
        RequestKind::Recorded(origins) => origins.iter().map(|origin| origin.items.len()).sum(),
        RequestKind::SharedStream(batch) => batch.rows as usize,
    }
}

impl Trainer {
    /// Takes the profile out of `join`.
    pub fn new(id: PeerId, join: &mut Join, cursor: Cursor, now: Duration) -> Result<Self> {
        let mut profile = std::mem::take(&mut join.profile);
        let taker = Taker { job: join.job, trainer: id };
        Ok(Self {
            id,
            pid: join.pid,
            lends_only: join.lends_only,
            sampler: ReplacementSampler::of(&mut profile)?,
            audit: Audit::new(profile.is_audited),
            file_checks: FileChecks::default(),
            has_had_company: false,
            is_idle: false,
            lag: None,
            last_active: now,
            span: tracing::info_span!("trainer", id, pid = join.pid),
            reader: Reader::new(taker, Members::of(&mut profile)?, cursor),
            streams: StreamLanes::default(),
            profile,
            requests: BTreeMap::new(),
            batches: BTreeMap::new(),
            pass: PassSettings::default(),
            open_rows: 0,
            batch_rows: 0,
            counts: RowCounts::default(),
            prompt_batches: 0,
        })
    }

    pub fn begin(&mut self, mut pass: PassSettings) {
        tracing::debug!(parent: &self.span, pass.own_order, "began a pass");
        self.requests.clear();
        self.streams.end_pass();
        self.file_checks = FileChecks::default();
        self.batches.retain(|_, batch| batch.stage == Stage::Sent);
        self.reader.begin(std::mem::take(&mut pass.needs).iter().map(|bitmap| &bitmap[..]));
        (self.pass, self.open_rows, self.batch_rows) = (pass, 0, 0);
    }

    pub fn request(&mut self, id: BatchId, request: Request, now: Duration) -> Result<()> {
        let rows = rows_of(&request.kind);
        if rows > MAX_BATCH_ROWS {
            return Err(Error::invalid(format!("batch_size {rows} is over {MAX_BATCH_ROWS}")));
        }
        let is_known = self.batches.contains_key(&id) || self.requests.contains_key(&id);
        if self.batches.len() + self.requests.len() >= MAX_PREFETCH || is_known {
            return Err(Error::invalid(format!("batch {id} is one request too many")));
        }
        let lacks_row = |Origin { items, rows }: &Origin| {
            rows.iter().flatten().any(|row| *row as usize >= items.len())
        };
        if matches!(&request.kind, RequestKind::Recorded(origins) if origins.iter().any(lacks_row))
        {
            return Err(Error::invalid("a recorded batch names a row that it lacks"));
        }
        if matches!(&request.kind, RequestKind::Named { names, .. } if names.len() != rows) {
            return Err(Error::invalid("a batch needs one name for each row"));
        }
        let fits_lane = match request.kind {
            RequestKind::Stream { .. } | RequestKind::SharedStream(_) => request.lane.is_some(),
            RequestKind::Fixed(_) => true,
            _ => request.lane.is_none(),
        };
        if !fits_lane {
            return Err(Error::invalid("a stream needs a lane, and the hub picks no rows for one"));
        }
        self.requests.insert(id, request);
        (self.last_active, self.is_idle) = (now, false);
        Ok(())
    }

    pub fn tick(&mut self, now: Duration, has_company: bool) {
        if self
            .batches
            .values()
            .any(|batch| matches!(batch.stage, Stage::Open(_) | Stage::InLane | Stage::Preparing))
        {
            self.last_active = now;
        }
        let waits_longer = has_company && !self.profile.is_shuffled;
        let patience = if waits_longer { IDLE_AFTER_IN_COMPANY } else { IDLE_AFTER };
        self.is_idle = now.saturating_sub(self.last_active) >= patience && self.lag.is_none();
    }

    /// Plans a block for this trainer, which only its own workers prepare unless it is admitted.
    pub fn plan(&self, task: TaskKind, store: &mut Store) -> Rc<Block> {
        store.plan_with(task, self.id, !self.audit.is_admitted(), None)
    }

    pub fn take_up_requests(&mut self, store: &mut Store, costs: &Costs, union: Option<&Union>) {
        while !self.audit.defers()
            && let Some((id, Request { kind, collate_seed, lane })) = self.requests.pop_first()
        {
            let rows = rows_of(&kind);
            self.batch_rows = self.batch_rows.max(rows);
            let mut batch = Batch::open(rows, collate_seed);
            let collate_seed = (self.pass.collation == Collation::Fused).then_some(collate_seed);
            let is_laned = lane.is_some();
            let mut plan = |task| match lane.clone() {
                Some(lane) => Claim::all_of(store.plan_in_lane(task, self.id, lane)),
                None => Claim::all_of(self.plan(task, store)),
            };
            let claims = match kind {
                RequestKind::Any(_) | RequestKind::Latest(_) => {
                    self.reader.pass.takes_all = matches!(kind, RequestKind::Latest(_));
                    self.open_rows += rows;
                    None
                }
                RequestKind::Fixed(items) | RequestKind::Named { items, .. }
                    if is_laned || collate_seed.is_some() =>
                {
                    Some(vec![plan(TaskKind::Fetch { items, collate_seed, one_by_one: false })])
                }
                RequestKind::Fixed(items) => {
                    let names: Vec<_> = items.iter().map(|item| item.seed).collect();
                    Some(self.find_or_plan(&items, &names, store, costs, union))
                }
                RequestKind::Named { items, names } => {
                    Some(self.find_or_plan(&items, &names, store, costs, union))
                }
                RequestKind::Recorded(origins) => {
                    let plan = |Origin { items, rows }| {
                        let mut claim = plan(TaskKind::Fetch {
                            items,
                            collate_seed,
                            one_by_one: rows.is_none(),
                        });
                        claim.rows = rows.unwrap_or(std::mem::take(&mut claim.rows));
                        claim
                    };
                    Some(origins.into_iter().map(plan).collect())
                }
                RequestKind::Stream { rows, iteration } => Some(vec![plan(TaskKind::Stream {
                    rows,
                    collate: collate_seed.is_some(),
                    iteration,
                })]),
                RequestKind::SharedStream(wanted) => {
                    lane.into_iter().for_each(|lane| self.streams.request(id, wanted, lane));
                    batch.stage = Stage::InLane;
                    None
                }
            };
            claims.into_iter().for_each(|claims| batch.fill(claims, self.id));
            self.batches.insert(id, batch);
        }
    }

    fn find_or_plan(
        &mut self,
        items: &[Item],
        names: &[u64],
        store: &mut Store,
        costs: &Costs,
        union: Option<&Union>,
    ) -> Vec<Claim> {
        let window_bytes = store.usual_bytes;
        // A block drawn from this trainer's subset alone would bias the order of the trainers
        // that read other indices too, so it stays out of the window.
        let is_partial = union.is_some_and(|union| union.len() > self.reader.members.len());
        let shares =
            window_bytes > 0 && self.audit.is_admitted() && !(self.pass.own_order && is_partial);
        let find = |(item, name): (&Item, &u64)| store.find(*name, &item.key).filter(|_| shares);
        let mut rows: Vec<_> = items.iter().zip(names).map(find).collect();
        let of_others = rows.iter().flatten().filter(|(block, _)| block.lead != self.id);
        if let Some(place) = of_others.filter_map(|(block, _)| block.place.get()).min() {
            self.lag = Some(Lag { place, since: self.last_active });
        }
        rows.iter().flatten().for_each(|(block, _)| store.queues.add(block));
        let missing: Vec<_> =
            (0..rows.len()).filter(|position| rows[*position].is_none()).collect();
        let at_once = match self.profile.seeds_together {
            true => usize::MAX,
            false => costs.block_rows(rows.len(), window_bytes),
        };
        for positions in missing.chunks(at_once) {
            let items = positions.iter().map(|position| items[*position].clone()).collect();
            let block = self.plan(TaskKind::fetch(items), store);
            if shares && self.pass.own_order {
                // A job that joins later can use these rows, and this one must not read them again.
                block.mark_all_taken(self.reader.taker);
                store.publish(&block, costs.bytes(block.samples()));
                self.reader.cursor = store.window.end();
            } else if shares {
                let names = positions.iter().map(|position| names[*position]).collect();
                store.publish_by_name(&block, names, costs.bytes(block.samples()));
            }
            for (row, position) in (0..).zip(positions) {
                rows[*position] = Some((block.clone(), row));
            }
        }
        claims_of(rows.into_iter().flatten())
    }

    /// Claims rows from the window for its open batches, and `spare` rows more.
    pub fn read(&mut self, store: &mut Store, spare: usize) {
        if self.audit.is_admitted() {
            self.reader.read(store, self.open_rows + spare);
        }
        if self.open_rows == 0 {
            return;
        }
        for batch in self.batches.values_mut() {
            let Stage::Open(rows) = batch.stage else { continue };
            let Some((claims, skipped)) = self.reader.take(rows) else { break };
            self.open_rows -= rows;
            let indices =
                claims.iter().flat_map(|c| c.rows.iter().filter_map(|r| c.block.index(*r)));
            batch.indices = indices.filter_map(|index| self.reader.members.rank(index)).collect();
            batch.counts.skipped = skipped;
            batch.fill(claims, self.id);
        }
    }

    /// How many rows it has claimed beyond its requests. Negative if it is short.
    pub fn surplus(&self) -> isize {
        self.reader.pass.claimed_rows as isize - self.open_rows as isize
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
            if batch.retry_foreign_failures(store, self.id, self.profile.seeds_together) {
                continue;
            }
            if let Some(failures) = batch.failures() {
                tracing::debug!(parent: span, batch = id, "failed");
                batch.stage = Stage::Failed;
                send(ToTrainer::Failed(*id, failures));
                continue;
            }
            for claim in batch.claims.iter().filter(|claim| !claim.block.items().is_empty()) {
                if claim.block.maker() != Some(self.id) {
                    batch.counts.foreign += claim.rows.len() as u64;
                }
                for Item { key, seed } in claim.items() {
                    let block = claim.block.id;
                    tracing::trace!(parent: span, batch = id, block, ?key, seed, "delivered");
                }
                if self.pass.wants_origins {
                    batch.origins.push(claim.origin(self.profile.seeds_together));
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
                is_exclusive: matches!(&batch.claims[..], [only] if Rc::strong_count(&only.block) == 1),
                indices: std::mem::take(&mut batch.indices),
                origins: std::mem::take(&mut batch.origins),
                counts: batch.counts,
                lane_state: batch.note(|prepared| &prepared.lane_state),
                stream_state: batch.note(|prepared| &prepared.stream_state),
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

    /// True if newcomers are admitted by agreeing with this trainer's rows. A `potluck lend`
    /// process is never the audit's reference, because it trains on nothing.
    pub fn is_reference(&self) -> bool {
        self.profile.is_audited && !self.lends_only && self.audit.is_admitted()
    }

    pub fn never_waits(&self) -> bool {
        self.prompt_batches >= PROMPT_BATCHES
    }

    pub fn release(&mut self, id: BatchId) {
        self.requests.remove(&id);
        match self.batches.remove(&id).map(|batch| batch.stage) {
            Some(Stage::Open(rows)) => self.open_rows -= rows,
            Some(Stage::InLane) => self.streams.withdraw(id),
            _ => {}
        }
    }

    /// Its claims, in the order in which it will use them.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.batches
            .values()
            .flat_map(|batch| &batch.claims)
            .chain(self.streams.by_worker.values().flat_map(|lane| lane.claims()))
            .chain(self.reader.claims())
            .chain(self.audit.claims())
            .chain(&self.file_checks.pending)
    }
}
