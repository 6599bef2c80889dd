//! Makes sure that the trainers of a feed really prepare the same samples.
//!
//! A *check* is a task in which a trainer's own worker makes another trainer's rows again, from the
//! same keys and seeds, and compares. Until a trainer has passed enough of them it is not
//! *admitted*: it takes no row of others, and its workers serve only itself. The first trainer is
//! admitted at once. Checks go on afterwards, at a small share of the feed's work.

use std::rc::Rc;
use std::time::Duration;

use potluck_core::window::Cursor;
use rand::RngExt;

use super::block::{Block, BlockId, Claim, Job};
use super::trainer::Trainer;
use super::{Feed, PeerId};
use crate::protocol::{Cause, Item, Key, Mismatch, TaskTime, ToTrainer};

/// This many rows miss a difference in one sample of ten once in 848 times.
const ADMISSION_ROWS: usize = 64;
/// A trainer's requests wait for its admission, until its workers have spent this long on checks or
/// have had nothing to check for this long. Then they serve it. Time that they wait for a CPU does
/// not count: on a crowded machine, working alone would only make everyone slower.
const ADMISSION_PATIENCE: Duration = Duration::from_secs(1);
/// Later checks take at most one row in this many, and this share of the workers' time.
const ROWS_PER_CHECKED_ROW: usize = 64;
const TIME_SHARE: f64 = 0.018;
const ROWS_PER_CHECK: usize = 4;
/// Rows that are fetched together have one seed, so there a check takes fewer.
const ROWS_PER_SEED: usize = 2;
/// A trainer is checked again once others have prepared this many blocks that it failed on.
const REFUTED_FAILURES: u32 = 3;

/// One trainer's part in the audit.
#[derive(Debug, Default)]
pub struct Audit {
    /// `None` once the trainer is admitted.
    admission: Option<Admission>,
    /// Set once it has been told to leave. It is then served no more.
    is_dismissed: bool,
    /// Set once its `collate_fn` has had the dataset's own objects, and so may have changed them.
    /// It is then served by its own workers, which serve nobody else.
    is_isolated: bool,
    /// Set while it is between two passes and has no workers, so that it can check nothing.
    pub is_resting: bool,
    was_admitted: bool,
    /// Rows of others that it will check once they are prepared.
    references: Vec<Claim>,
    checks: Vec<Claim>,
    last_checked: BlockId,
    refuted_failures: u32,
}

#[derive(Debug)]
struct Admission {
    agreed_rows: usize,
    /// How many rows may still be prepared only to be checked, should some of them fail.
    spare_rows: usize,
    cursor: Cursor,
    /// The last of the store's references that it has taken.
    last_reference: BlockId,
    /// Rows on which it has disagreed with another trainer. They are checked first.
    disputed: Vec<Item>,
    has_planned_disputed: bool,
    /// Since when it has had a worker ready and nothing to check.
    since: Option<Duration>,
    /// What its checks have taken, for each of its workers.
    check_seconds: f64,
    is_overdue: bool,
}

/// What the feed may spend on later checks.
#[derive(Debug, Default)]
pub struct Budget {
    rows: usize,
    seconds: f64,
    pub checked_rows: u64,
}

impl Audit {
    pub fn new(is_audited: bool) -> Self {
        let mut audit = Self::default();
        if is_audited {
            audit.restart(Vec::new());
        }
        audit
    }

    pub fn is_admitted(&self) -> bool {
        self.admission.is_none() && !self.is_dismissed && !self.is_isolated
    }

    /// Whether the trainer's requests have to wait.
    pub fn defers(&self) -> bool {
        self.is_dismissed || self.is_awaited()
    }

    pub fn is_awaited(&self) -> bool {
        !self.is_resting && self.admission.as_ref().is_some_and(|admission| !admission.is_overdue)
    }

    pub fn tick(&mut self, now: Duration, has_worker: bool) {
        if let Some(admission) = self.admission.as_mut().filter(|_| has_worker) {
            admission.since.take_if(|_| !self.checks.is_empty());
            let idle = now.saturating_sub(*admission.since.get_or_insert(now));
            let spent = idle.as_secs_f64() + admission.check_seconds;
            admission.is_overdue |= spent >= ADMISSION_PATIENCE.as_secs_f64();
        }
    }

    fn restart(&mut self, mut disputed: Vec<Item>) {
        let earlier = self.admission.take();
        let (since, is_overdue) =
            earlier.as_ref().map_or((None, false), |a| (a.since, a.is_overdue));
        disputed.extend(earlier.into_iter().flat_map(|earlier| earlier.disputed));
        self.admission = (!self.is_dismissed && !self.is_isolated).then_some(Admission {
            agreed_rows: 0,
            spare_rows: 2 * ADMISSION_ROWS,
            cursor: 0,
            last_reference: 0,
            disputed,
            has_planned_disputed: false,
            since,
            check_seconds: 0.0,
            is_overdue,
        });
        self.drop_checks();
    }

    /// Its workers are gone. The next ones are new, so its `collate_fn` has not touched them.
    pub fn rest(&mut self) {
        self.drop_checks();
        self.is_resting = true;
        if std::mem::take(&mut self.is_isolated) {
            self.restart(Vec::new());
        }
        if let Some(admission) = &mut self.admission {
            (admission.since, admission.check_seconds, admission.is_overdue) = (None, 0.0, false);
        }
    }

    fn drop_checks(&mut self) {
        self.references.clear();
        self.checks.clear();
    }

    fn pending(&self) -> usize {
        self.references.len() + self.checks.len()
    }

    /// The blocks that hold up its admission.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.checks.iter().chain(&self.references)
    }
}

impl Trainer {
    /// Whether others are admitted by agreeing with it. A lender's dataset proves nothing.
    fn sets_standard(&self) -> bool {
        self.profile.is_audited && !self.lends_only && self.audit.is_admitted()
    }
}

impl Feed {
    pub(super) fn audit(&mut self) {
        self.appoint_standard();
        let is_active = |t: &Trainer| t.audit.admission.is_some() || t.audit.pending() > 0;
        let active: Vec<_> =
            self.trainers.iter().filter(|(_, t)| is_active(t)).map(|(id, _)| *id).collect();
        for id in active {
            // A row from a file that has changed since says nothing about its maker's code.
            if self.trainers.get(&id).is_some_and(|t| !t.file_checks.is_settled()) {
                continue;
            }
            self.judge_checks(id);
            self.plan_references(id);
            self.plan_checks(id);
        }
        if !self.trainers.values().any(|trainer| trainer.audit.is_awaited()) {
            self.store.references.clear();
        }
    }

    /// With nobody to compare with, the oldest trainer is admitted, and takes over no older row.
    fn appoint_standard(&mut self) {
        if self.trainers.values().any(Trainer::sets_standard) {
            return;
        }
        let can_be = |t: &Trainer| t.audit.admission.is_some() && !t.lends_only;
        if let Some((&id, _)) = self.trainers.iter().find(|(_, trainer)| can_be(trainer)) {
            self.make_standard(id);
        }
    }

    fn make_standard(&mut self, id: PeerId) {
        self.store.clear();
        for id in self.audited() {
            self.check_again(id, Vec::new());
        }
        self.admit(id);
    }

    fn audited(&self) -> Vec<PeerId> {
        self.trainers.iter().filter(|(_, t)| t.profile.is_audited).map(|(id, _)| *id).collect()
    }

    fn admit(&mut self, id: PeerId) {
        tracing::info!(trainer = id, "admitted");
        if let Some(Trainer { audit, .. }) = self.trainers.get_mut(&id) {
            *audit = Audit { was_admitted: true, is_resting: audit.is_resting, ..Audit::default() };
            self.pool.set_pooled(id, true);
        }
    }

    pub(super) fn isolate(&mut self, id: PeerId) {
        if let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&id)
            && profile.is_audited
        {
            *audit = Audit { is_isolated: true, ..Audit::default() };
            self.pool.set_pooled(id, false);
        }
    }

    fn check_again(&mut self, id: PeerId, disputed: Vec<Item>) {
        self.trainers.entry(id).and_modify(|trainer| trainer.audit.restart(disputed));
        self.pool.set_pooled(id, false);
    }

    fn dismiss(&mut self, id: PeerId, cause: Cause) {
        tracing::warn!(trainer = id, "its samples differ from the feed's");
        let was_admitted = self.trainers.get(&id).is_some_and(|t| t.audit.was_admitted);
        self.turn_away(id);
        self.tell(id, ToTrainer::Mismatch(Mismatch { cause, must_leave: true, was_admitted }));
    }

    /// Serves a trainer no more, and takes no more rows from its workers.
    pub(super) fn turn_away(&mut self, id: PeerId) {
        if let Some(Trainer { audit, .. }) = self.trainers.get_mut(&id) {
            *audit = Audit { is_dismissed: true, ..Audit::default() };
            self.pool.set_pooled(id, false);
        }
    }

    fn judge_checks(&mut self, id: PeerId) {
        while let Some(Trainer { audit, .. }) = self.trainers.get_mut(&id)
            && let Some(place) = audit.checks.iter().position(|check| check.block.is_prepared())
        {
            let check = audit.checks.swap_remove(place);
            let Job::Check { origin, maker, .. } = &check.block.job else { continue };
            self.budget.checked_rows += origin.items.len() as u64;
            match (check.block.failure().cloned(), &mut audit.admission) {
                (None, Some(admission)) => admission.agreed_rows += check.block.checked_rows(),
                (Some(cause), Some(_)) => self.dismiss(id, cause),
                (Some(cause @ Cause::Samples(_)), None) => {
                    self.settle_dispute([id, *maker], &origin.items, cause)
                }
                // A trainer whose code begins to fail has learnt nothing about the others' rows.
                (_, None) => {}
            }
        }
    }

    /// Two admitted trainers disagree, and either may be the one that has changed. A third trainer
    /// can tell. Without one, both leave. Everyone drops what is under way.
    fn settle_dispute(&mut self, parties: [PeerId; 2], items: &[Item], cause: Cause) {
        self.store.clear();
        let has_third =
            self.trainers.iter().any(|(id, t)| t.sets_standard() && !parties.contains(id));
        for id in self.audited() {
            let is_party = parties.contains(&id);
            if is_party && !has_third {
                self.dismiss(id, cause.clone());
                continue;
            }
            let Some(Trainer { audit, .. }) = self.trainers.get_mut(&id) else { continue };
            let was_admitted = audit.was_admitted && !audit.is_dismissed;
            audit.drop_checks();
            if is_party || !audit.is_admitted() {
                self.check_again(id, if is_party { items.to_vec() } else { Vec::new() });
            }
            if was_admitted {
                let mismatch = Mismatch { cause: cause.clone(), must_leave: false, was_admitted };
                self.tell(id, ToTrainer::Mismatch(mismatch));
            }
        }
    }

    /// Finds rows for a trainer that is not admitted yet, or admits it.
    fn plan_references(&mut self, id: PeerId) {
        let standards = || self.trainers.values().filter(|trainer| trainer.sets_standard());
        let has_standard = standards().next().is_some();
        let has_rested = standards().all(|trainer| trainer.audit.is_resting);
        let Some(Trainer { audit, profile, lends_only, .. }) = self.trainers.get_mut(&id) else {
            return;
        };
        let Audit { admission: Some(admission), references, checks, .. } = audit else { return };
        if !has_standard || self.pool.lent_by(id) == 0 {
            return;
        }
        // While every admitted trainer is between two passes, nobody can make a row to compare with.
        let can_make = self.pool.has_pooled_worker() || !has_rested;
        references.retain(|reference| can_make || reference.block.is_prepared());
        if can_make
            && !std::mem::replace(&mut admission.has_planned_disputed, true)
            && !admission.disputed.is_empty()
        {
            let job = Job::fetch(admission.disputed.clone());
            references.push(Claim::all_of(self.store.plan(job, id)));
        }
        let most = if profile.seeds_together { ROWS_PER_SEED } else { ROWS_PER_CHECK };
        // The window's rows are a fair sample only if the order is random, and each has a seed.
        let keys = &profile.audit_keys;
        let uses_window =
            !can_make || keys.is_empty() || profile.is_shuffled && !profile.seeds_together;
        while references.len() + checks.len() < 2 * self.pool.lent_by(id).max(1) {
            let checking: usize = checks.iter().map(|check| check.block.checked_rows()).sum();
            let waiting: usize = references.iter().map(|claim| claim.rows.len()).sum();
            let lacking = ADMISSION_ROWS.saturating_sub(admission.agreed_rows + checking + waiting);
            if lacking == 0 {
                break;
            }
            let known = uses_window.then(|| self.store.window.read(&mut admission.cursor));
            let spare = || {
                let is_new = |block: &&Rc<Block>| block.id > admission.last_reference;
                let block = self.store.references.iter().find(is_new)?;
                admission.last_reference = block.id;
                Some(block)
            };
            let reference = if let Some(block) = known.and_then(|block| block.or_else(spare)) {
                if !can_make && !block.is_prepared() {
                    continue;
                }
                let rows = block.samples().min(lacking.min(4 * most) as u32);
                Claim::new(block.clone(), (0..rows).collect())
            } else if can_make && !keys.is_empty() && admission.spare_rows > 0 {
                let item = |_| {
                    let key = Key::Index(keys[self.rng.random_range(0..keys.len())]);
                    Item { key, seed: self.rng.random() }
                };
                let items: Vec<_> = (0..lacking.min(most)).map(item).collect();
                admission.spare_rows = admission.spare_rows.saturating_sub(items.len());
                let block = self.store.plan(Job::fetch(items), id);
                if uses_window {
                    admission.last_reference = block.id;
                    self.store.references.push(block.clone());
                }
                Claim::all_of(block)
            } else {
                break;
            };
            self.store.queues.add(&reference.block);
            references.push(reference);
        }
        if !references.is_empty() || !checks.is_empty() {
            return;
        }
        if admission.agreed_rows >= ADMISSION_ROWS {
            self.admit(id);
        } else if !can_make && !*lends_only {
            self.make_standard(id);
        }
    }

    fn plan_checks(&mut self, id: PeerId) {
        let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&id) else { return };
        let mut has_dropped = false;
        for reference in audit.references.extract_if(.., |claim| claim.block.is_prepared()) {
            let maker = reference.block.maker().filter(|maker| *maker != id);
            let (Some(maker), None, Some(_)) = (maker, reference.block.failure(), reference.part())
            else {
                has_dropped = true;
                continue;
            };
            let origin = reference.origin(profile.seeds_together);
            let (rows, inputs) = (reference.rows.len(), vec![reference].into());
            let check = self.store.plan(Job::Check { inputs, origin, rows, maker }, id);
            audit.checks.push(Claim::all_of(check));
        }
        self.has_more_to_do |= has_dropped;
    }

    /// Takes note of a finished task, and now and then has another trainer check its rows.
    pub(super) fn audit_block(&mut self, block: &Rc<Block>, time: TaskTime) {
        let seconds = f64::from(time.cpu + time.blocked).max(0.0).min(f64::from(u32::MAX));
        if let (Job::Check { .. }, Some(lead)) = (&block.job, self.trainers.get_mut(&block.lead)) {
            match &mut lead.audit.admission {
                Some(admission) => {
                    admission.since = None;
                    admission.check_seconds +=
                        seconds / self.pool.lent_by(block.lead).max(1) as f64;
                }
                None => self.budget.seconds -= seconds,
            }
        }
        if block.failure().is_some() {
            return;
        }
        if let Some(failed) = block.failed_in.get() {
            self.refute(failed, block.lead);
        }
        let (samples, maker) = (block.items().len(), block.maker());
        if block.is_own_only() || samples == 0 {
            return;
        }
        let can_check = |(id, trainer): &(&PeerId, &mut Trainer)| {
            let Trainer { audit, profile, .. } = trainer;
            let is_free = audit.is_admitted() && !audit.is_resting && audit.pending() == 0;
            Some(**id) != maker && profile.is_audited && is_free
        };
        let checkers = self.trainers.iter_mut().filter(can_check);
        let Some((_, checker)) = checkers.min_by_key(|(_, t)| t.audit.last_checked) else { return };
        let rows =
            if checker.profile.seeds_together { samples } else { samples.min(ROWS_PER_CHECK) };
        let (budget, price) = (&mut self.budget, rows * ROWS_PER_CHECKED_ROW);
        budget.rows += samples;
        budget.seconds = (budget.seconds + TIME_SHARE * seconds).min(1.0);
        if budget.rows >= price && budget.seconds >= 0.0 {
            budget.rows = (budget.rows - price).min(price);
            let first = self.rng.random_range(0..=samples - rows) as u32;
            let rows = (first..first + rows as u32).collect();
            checker.audit.references.push(Claim::new(block.clone(), rows));
            checker.audit.last_checked = block.id;
        }
    }

    /// A trainer whose workers fail where others succeed would cost everyone a retry for each block.
    fn refute(&mut self, failed: PeerId, by: PeerId) {
        if self.trainers.get(&by).is_some_and(Trainer::sets_standard)
            && let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&failed)
            && profile.is_audited
            && audit.is_admitted()
        {
            audit.refuted_failures += 1;
            if audit.refuted_failures >= REFUTED_FAILURES {
                self.check_again(failed, Vec::new());
            }
        }
    }
}
