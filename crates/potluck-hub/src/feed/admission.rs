//! Where each trainer stands in the audit. `audit.rs` plans the checks and acts on their results.

use std::time::Duration;

use potluck_core::window::Cursor;

use super::block::{BlockId, Claim};
use super::peer::PeerId;
use crate::protocol::Item;

/// A newcomer compares this many rows. If one sample in ten differs, they all agree by chance only
/// once in 848 times.
pub const ADMISSION_ROWS: usize = 64;
/// At most so many rows are prepared only to be checked. That allows for some that fail.
pub const SPARE_ROWS: usize = 2 * ADMISSION_ROWS;
/// A trainer's requests wait for its admission, until its workers have spent this long on checks or
/// have had nothing to check for this long. Then they serve it. Time that they wait for a CPU does
/// not count: on a crowded machine, working alone would only make everyone slower.
const ADMISSION_PATIENCE: Duration = Duration::from_secs(1);

/// One trainer's part in the audit.
#[derive(Debug, Default)]
pub struct Audit {
    /// `None` once the trainer is admitted.
    pub admission: Option<Admission>,
    /// Set once it has been told to leave. It is then served no more.
    pub is_dismissed: bool,
    /// Set once its `collate_fn` has had the dataset's own objects, and so may have changed them.
    /// It is then served by its own workers, which serve nobody else.
    pub is_isolated: bool,
    /// Set while it is between two passes and has no workers, so that it can check nothing.
    pub is_resting: bool,
    pub was_admitted: bool,
    /// Rows of others that it will check once they are prepared.
    pub to_check: Vec<Claim>,
    /// Its checks that are under way, each with the trainer whose worker made the rows.
    pub checks: Vec<(Claim, PeerId)>,
    pub last_checked: BlockId,
    /// How many blocks its workers have failed on that another trainer's workers then prepared.
    pub own_failures: u32,
}

/// How far a newcomer has come in its first comparison with the feed's rows.
#[derive(Debug)]
pub struct Admission {
    pub agreed_rows: usize,
    /// How many rows may still be prepared only to be checked.
    pub spare_rows: usize,
    pub cursor: Cursor,
    /// The last of the store's `audit_blocks` that it has taken.
    pub last_audit_block: BlockId,
    /// Rows on which it has disagreed with another trainer. They are checked first.
    pub disputed: Vec<Item>,
    pub has_planned_disputed: bool,
    /// Since when it has had a worker ready and nothing to check.
    pub since: Option<Duration>,
    /// What its checks have taken, for each of its workers.
    pub check_seconds: f64,
    pub is_overdue: bool,
}

/// What the feed may spend on later checks.
#[derive(Debug, Default)]
pub struct Budget {
    pub rows: usize,
    pub seconds: f64,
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

    pub fn restart(&mut self, mut disputed: Vec<Item>) {
        let earlier = self.admission.take();
        let (since, is_overdue) =
            earlier.as_ref().map_or((None, false), |a| (a.since, a.is_overdue));
        disputed.extend(earlier.into_iter().flat_map(|earlier| earlier.disputed));
        self.admission = (!self.is_dismissed && !self.is_isolated).then_some(Admission {
            agreed_rows: 0,
            spare_rows: SPARE_ROWS,
            cursor: 0,
            last_audit_block: 0,
            disputed,
            has_planned_disputed: false,
            since,
            check_seconds: 0.0,
            is_overdue,
        });
        self.drop_checks();
    }

    /// The trainer has ended its workers. Its next ones will have a fresh copy of the dataset,
    /// which its `collate_fn` has not touched, so an isolated trainer may be admitted again.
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

    pub fn drop_checks(&mut self) {
        self.to_check.clear();
        self.checks.clear();
    }

    pub fn pending(&self) -> usize {
        self.to_check.len() + self.checks.len()
    }

    /// The blocks that hold up its admission.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.checks.iter().map(|(check, _)| check).chain(&self.to_check)
    }
}
