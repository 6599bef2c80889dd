//! Makes sure that the trainers of a feed really prepare the same samples.
//!
//! A *check* is a task in which a trainer's own worker makes another trainer's rows again, from the
//! same keys and seeds, and compares. Until a trainer has passed enough of them it is not
//! *admitted*: it takes no row of others, and its workers serve only itself. The first trainer is
//! admitted at once, and so is one whose process has agreed with the feed's trainers before. Checks
//! go on afterwards, at a small share of the feed's work.

use std::rc::Rc;

use rand::RngExt;

use super::admission::{ADMISSION_ROWS, Audit, SPARE_ROWS};
use super::block::{Block, Claim};
use super::peer::{Outgoing, PeerId};
use super::state::Feed;
use super::trainer::Trainer;
use crate::protocol::{Cause, Item, Key, Mismatch, TaskKind, TaskTime, ToTrainer};

/// Later checks take at most one row in this many, and this share of the workers' time.
const ROWS_PER_CHECKED_ROW: usize = 64;
const TIME_SHARE: f64 = 0.018;
/// After so many rows there is a check whatever it costs. Otherwise one check that was slow by
/// chance would use up the time of a feed with cheap samples for many passes.
const MAX_UNCHECKED_ROWS: usize = 4096;
const ROWS_PER_CHECK: usize = 4;
/// Rows that are fetched together have one seed, so there a check takes fewer.
const ROWS_PER_SEED: usize = 2;
/// A trainer is checked again once others have prepared this many blocks that it failed on.
const MAX_OWN_FAILURES: u32 = 3;

impl Feed {
    pub(super) fn audit(&mut self) {
        self.admit_known();
        self.choose_reference_trainer();
        let is_active = |t: &Trainer| t.audit.admission.is_some() || t.audit.pending() > 0;
        let active: Vec<_> =
            self.trainers.iter().filter(|(_, t)| is_active(t)).map(|(id, _)| *id).collect();
        for id in active {
            // Checks wait until the files are known to be unchanged. Otherwise a row made from an
            // older file would count as a difference between the trainers.
            if self.trainers.get(&id).is_some_and(|t| !t.file_checks.pending.is_empty()) {
                continue;
            }
            self.judge_checks(id);
            self.find_rows_to_check(id);
            self.plan_checks(id);
        }
        if !self.trainers.values().any(|trainer| trainer.audit.is_awaited()) {
            self.store.audit_blocks.clear();
        }
    }

    fn admit_known(&mut self) {
        let agreement = self.agreement;
        let is_known = |(_, t): &(&PeerId, &Trainer)| {
            t.audit.admission.is_some() && agreement.is_some() && t.profile.agreement == agreement
        };
        while let Some((&id, _)) = self.trainers.iter().find(is_known) {
            self.admit(id);
        }
    }

    /// If no admitted trainer is left to compare with, the oldest newcomer is admitted unchecked.
    /// The window is emptied then, because that trainer has not compared the rows in it.
    fn choose_reference_trainer(&mut self) {
        if self.trainers.values().any(Trainer::is_reference) {
            return;
        }
        let can_be = |t: &Trainer| t.audit.admission.is_some() && !t.lends_only;
        if let Some((&id, _)) = self.trainers.iter().find(|(_, trainer)| can_be(trainer)) {
            self.make_reference_trainer(id);
        }
    }

    fn make_reference_trainer(&mut self, id: PeerId) {
        self.store.clear();
        let known = self.trainers.get(&id).and_then(|trainer| trainer.profile.agreement);
        self.agreement = Some(known.unwrap_or_else(|| self.rng.random()));
        for id in self.audited() {
            self.check_again(id, Vec::new());
        }
        self.admit(id);
        self.admit_known();
    }

    fn audited(&self) -> Vec<PeerId> {
        self.trainers.iter().filter(|(_, t)| t.profile.is_audited).map(|(id, _)| *id).collect()
    }

    fn admit(&mut self, id: PeerId) {
        tracing::info!(trainer = id, "admitted");
        if let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&id) {
            *audit = Audit { was_admitted: true, is_resting: audit.is_resting, ..Audit::default() };
            profile.agreement = self.agreement;
            self.pool.set_pooled(id, true);
        }
    }

    /// Only a comparison earns an agreement. A trainer that was admitted as the first learns of it
    /// now, since until now nothing showed that another loader of its process makes the same rows.
    fn announce_agreement(&mut self) {
        let Some(agreement) = self.agreement else { return };
        for (id, _) in self.trainers.iter().filter(|(_, trainer)| trainer.is_reference()) {
            self.outbox.push((*id, Outgoing::Trainer(ToTrainer::Agreed(agreement))));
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

    /// There is a sign that its rows differ, so its earlier admission counts no more.
    fn doubt(&mut self, id: PeerId, disputed: Vec<Item>) {
        self.trainers.entry(id).and_modify(|trainer| trainer.profile.agreement = None);
        self.check_again(id, disputed);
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
            && let Some(place) =
                audit.checks.iter().position(|(check, _)| check.block.is_prepared())
        {
            let (check, maker) = audit.checks.swap_remove(place);
            let TaskKind::Check(origin) = &check.block.task else { continue };
            self.budget.checked_rows += origin.items.len() as u64;
            match (check.block.failure().cloned(), &mut audit.admission) {
                (None, Some(admission)) => admission.agreed_rows += check.block.checked_rows(),
                (Some(cause), Some(_)) => self.dismiss(id, cause),
                (Some(cause @ Cause::Differs(_)), None) => {
                    self.settle_dispute([id, maker], &origin.items, cause)
                }
                // An admitted trainer's worker could not make the row. That is no evidence that
                // the other trainer's row is wrong.
                (_, None) => {}
            }
        }
    }

    /// Two admitted trainers disagree, and either may be the one that has changed. A third trainer
    /// can tell. Without one, both leave. Everyone drops what is under way.
    fn settle_dispute(&mut self, parties: [PeerId; 2], items: &[Item], cause: Cause) {
        self.store.clear();
        let has_third =
            self.trainers.iter().any(|(id, t)| t.is_reference() && !parties.contains(id));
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
                self.doubt(id, if is_party { items.to_vec() } else { Vec::new() });
            }
            if was_admitted {
                let mismatch = Mismatch { cause: cause.clone(), must_leave: false, was_admitted };
                self.tell(id, ToTrainer::Mismatch(mismatch));
            }
        }
    }

    /// Finds rows for a trainer that is not admitted yet, or admits it.
    fn find_rows_to_check(&mut self, id: PeerId) {
        let reference_trainers = || self.trainers.values().filter(|trainer| trainer.is_reference());
        let has_reference = reference_trainers().next().is_some();
        let has_rested = reference_trainers().all(|trainer| trainer.audit.is_resting);
        let Some(Trainer { audit, profile, lends_only, .. }) = self.trainers.get_mut(&id) else {
            return;
        };
        let Audit { admission: Some(admission), to_check, checks, .. } = audit else { return };
        if !has_reference || self.pool.lent_by(id) == 0 {
            return;
        }
        // While every admitted trainer is between two passes, nobody can make a row to compare
        // with.
        let can_make = self.pool.has_pooled_worker() || !has_rested;
        to_check.retain(|theirs| can_make || theirs.block.is_prepared());
        if can_make
            && !std::mem::replace(&mut admission.has_planned_disputed, true)
            && !admission.disputed.is_empty()
        {
            let task = TaskKind::fetch(admission.disputed.clone());
            to_check.push(Claim::all_of(self.store.plan(task, id)));
        }
        let most = if profile.seeds_together { ROWS_PER_SEED } else { ROWS_PER_CHECK };
        // The window's rows are a fair sample only if the order is random, and each has a seed.
        let keys = &profile.audit_keys;
        let uses_window =
            !can_make || keys.is_empty() || profile.is_shuffled && !profile.seeds_together;
        let needed = profile
            .audit_limit
            .map_or(ADMISSION_ROWS, |samples| samples.min(ADMISSION_ROWS as u64) as usize);
        while to_check.len() + checks.len() < 2 * self.pool.lent_by(id).max(1) {
            let checking: usize = checks.iter().map(|(check, _)| check.block.checked_rows()).sum();
            let waiting: usize = to_check.iter().map(|claim| claim.rows.len()).sum();
            let lacking = needed.saturating_sub(admission.agreed_rows + checking + waiting);
            if lacking == 0 {
                break;
            }
            let known = uses_window.then(|| self.store.window.read(&mut admission.cursor));
            let spare = || {
                let is_new = |block: &&Rc<Block>| block.id > admission.last_audit_block;
                let block = self.store.audit_blocks.iter().find(is_new)?;
                admission.last_audit_block = block.id;
                Some(block)
            };
            let theirs = if let Some(block) = known.and_then(|block| block.or_else(spare)) {
                if !can_make && !block.is_prepared() {
                    continue;
                }
                // Rows that were seeded together are all made again, so they may as well all count.
                let at_once = if profile.seeds_together { lacking } else { lacking.min(4 * most) };
                let rows = block.samples().min(at_once as u32);
                Claim::new(block.clone(), (0..rows).collect())
            } else if can_make && !keys.is_empty() && admission.spare_rows > 0 {
                // The keys are taken in turn, so that each sample of a small dataset is compared.
                let item = |offset| {
                    let key =
                        Key::Index(keys[(SPARE_ROWS - admission.spare_rows + offset) % keys.len()]);
                    Item { key, seed: self.rng.random() }
                };
                let items: Vec<_> = (0..lacking.min(most)).map(item).collect();
                admission.spare_rows = admission.spare_rows.saturating_sub(items.len());
                let block = self.store.plan(TaskKind::fetch(items), id);
                if uses_window {
                    admission.last_audit_block = block.id;
                    self.store.audit_blocks.push(block.clone());
                }
                Claim::all_of(block)
            } else {
                break;
            };
            self.store.queues.add(&theirs.block);
            to_check.push(theirs);
        }
        if !to_check.is_empty() || !checks.is_empty() {
            return;
        }
        if admission.agreed_rows >= needed {
            self.admit(id);
            self.announce_agreement();
        } else if !can_make && !*lends_only {
            self.make_reference_trainer(id);
        }
    }

    fn plan_checks(&mut self, id: PeerId) {
        let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&id) else { return };
        let mut has_dropped = false;
        for theirs in audit.to_check.extract_if(.., |claim| claim.block.is_prepared()) {
            let maker = theirs.block.maker().filter(|maker| *maker != id);
            let (Some(maker), None, Some(_)) = (maker, theirs.block.failure(), theirs.part())
            else {
                has_dropped = true;
                continue;
            };
            let origin = theirs.origin(profile.seeds_together);
            let check = self.store.plan_on(TaskKind::Check(origin), vec![theirs], id);
            audit.checks.push((Claim::all_of(check), maker));
        }
        self.has_more_to_do |= has_dropped;
    }

    /// Takes note of a finished task, and now and then has another trainer check its rows.
    pub(super) fn audit_block(&mut self, block: &Rc<Block>, time: TaskTime) {
        let seconds = f64::from(time.cpu + time.blocked).max(0.0).min(f64::from(u32::MAX));
        if let (TaskKind::Check(_), Some(lead)) = (&block.task, self.trainers.get_mut(&block.lead))
        {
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
            self.count_own_failure(failed, block.lead);
        }
        let (samples, maker) = (block.items().len(), block.maker());
        // Sharing must not take more calls than working alone, so hits pay for the checks. A
        // lender's rows are checked regardless, since a job with only lenders never has a hit.
        let is_lent = maker.and_then(|id| self.trainers.get(&id)).is_some_and(|t| t.lends_only);
        let is_paid_for = self.counts.hits > self.budget.checked_rows;
        if block.is_own_only() || samples == 0 || !(is_paid_for || is_lent) {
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
        if budget.rows >= price && (budget.seconds >= 0.0 || budget.rows >= MAX_UNCHECKED_ROWS) {
            budget.rows = (budget.rows - price).min(price);
            let first = self.rng.random_range(0..=samples - rows) as u32;
            let rows = (first..first + rows as u32).collect();
            checker.audit.to_check.push(Claim::new(block.clone(), rows));
            checker.audit.last_checked = block.id;
        }
    }

    /// Counts a block that failed in one trainer's worker and was then prepared by another's. Such
    /// workers cost everyone a retry for each block, so after a few they leave the pool.
    fn count_own_failure(&mut self, failed: PeerId, by: PeerId) {
        if self.trainers.get(&by).is_some_and(Trainer::is_reference)
            && let Some(Trainer { audit, profile, .. }) = self.trainers.get_mut(&failed)
            && profile.is_audited
            && audit.is_admitted()
        {
            audit.own_failures += 1;
            if audit.own_failures >= MAX_OWN_FAILURES {
                self.doubt(failed, Vec::new());
            }
        }
    }
}
