//! How long a lane waits for its supplier.
//!
//! A lane that waits saves work, and one that catches up throws the saving away. So it waits while
//! the supplier is about as fast as it would be itself, or fast enough for the training loop. A
//! lane costs the loop time only while the loop waits and has none of that lane's batches ready.

use std::time::Duration;

use super::peer::PeerId;
use crate::protocol::TaskTime;

/// A lane puts up with this much lost time, in seconds.
const GRACE: f64 = 0.5;
/// A supplier may take this many times as long as the lane would. Timings are that noisy.
const SLACK: f64 = 2.0;
/// The share of its time that a lane may lose to a slow or an idle supplier.
const TOLERATED_LOSS: f64 = 0.05;

/// A trainer, and the number of one of its workers.
pub type LaneId = (PeerId, u32);

/// A lane whose next batch has rows that another lane lacks.
#[derive(Clone, Copy, Debug)]
pub struct Supplier {
    pub id: LaneId,
    pub state: SupplierState,
    /// Nothing comes from it until it has read this many rows.
    pub batch_rows: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SupplierState {
    /// It may not go on until its training loop has.
    Idle,
    /// The same, but that loop is only waiting for another lane, as it would in any job.
    HeldUp,
    Working,
}

#[derive(Debug, Default)]
pub struct Patience {
    /// The rows that the lane's own worker has read, and how long they took it.
    own_rows: u64,
    own_seconds: f64,
    longest_step: f64,
    /// By how many seconds each supplier is later than its slack allows. They are kept apart, so
    /// that lanes which give up on a slow supplier still wait for the one of them that catches up.
    delays: Vec<(LaneId, f64)>,
    /// The seconds that the loop has lost beyond its tolerance, to idle suppliers and to others.
    lost_to_work: f64,
    lost_to_idling: f64,
    /// The supplier that the lane waits for.
    pub awaited: Option<Supplier>,
    /// The supplier that it would wait for, had it not given up on it.
    pub refused: Option<Supplier>,
}

impl Patience {
    /// `crowding` is how many workers each CPU would have to run if nobody shared.
    pub fn note_own(&mut self, rows: u32, effort: TaskTime, took: Duration, crowding: f64) {
        let unshared = f64::from(effort.cpu) * crowding.max(1.0) + f64::from(effort.blocked);
        let seconds = took.as_secs_f64().max(if unshared.is_finite() { unshared } else { 0.0 });
        self.own_rows += u64::from(rows);
        self.own_seconds += seconds;
        // Whatever held this worker up, such as opening a shard, holds a supplier up as well.
        self.longest_step = self.longest_step.max(took.as_secs_f64());
    }

    /// The lane has taken so many rows that it would otherwise have had to read.
    pub fn note_taken(&mut self, rows: u32) {
        self.forgive(rows, |_| true);
    }

    /// Another lane has read past so many rows, which it does for all who wait for it.
    pub fn note_caught_up(&mut self, other: LaneId, rows: u32) {
        if self.awaited.is_some_and(|awaited| awaited.id == other) {
            self.forgive(rows, |id| id == other);
        }
    }

    fn forgive(&mut self, rows: u32, has_earned_it: impl Fn(LaneId) -> bool) {
        let saved = SLACK * self.own_time(rows);
        self.delays.retain_mut(|(id, delay)| {
            *delay -= if has_earned_it(*id) { saved } else { 0.0 };
            *delay > 0.0
        });
    }

    pub fn pass_time(&mut self, elapsed: Duration, holds_loop_up: bool) {
        let seconds = elapsed.as_secs_f64();
        let is_idle = |supplier: &Supplier| supplier.state == SupplierState::Idle;
        // A lane goes on taking a refused supplier's rows while it catches up. If that time did not
        // count, those rows would restore its patience, and it would never overtake the supplier.
        let at_work = [self.awaited, self.refused].map(|it| it.filter(|it| !is_idle(it)));
        // The caps let a lane forgive a supplier that has recovered.
        for supplier in at_work.into_iter().flatten() {
            let delay = (self.delay_of(supplier) + seconds).min(self.limit(supplier) + GRACE);
            self.delays.retain(|(id, _)| *id != supplier.id);
            self.delays.push((supplier.id, delay));
        }
        let after = |lost: f64, is_to_blame: bool| {
            let share = f64::from(holds_loop_up && is_to_blame) - TOLERATED_LOSS;
            (lost + share * seconds).clamp(0.0, GRACE * 1.1)
        };
        self.lost_to_work = after(self.lost_to_work, at_work.iter().any(Option::is_some));
        self.lost_to_idling =
            after(self.lost_to_idling, self.awaited.as_ref().is_some_and(is_idle));
    }

    pub fn waits_for(&self, supplier: Supplier) -> bool {
        let is_slow = self.lost_to_work >= GRACE && self.delay_of(supplier) >= self.limit(supplier);
        let idles = self.lost_to_idling >= GRACE && supplier.state == SupplierState::Idle;
        !is_slow && !idles
    }

    fn delay_of(&self, supplier: Supplier) -> f64 {
        self.delays.iter().find(|(id, _)| *id == supplier.id).map_or(0.0, |(_, delay)| *delay)
    }

    /// A supplier with larger batches takes longer over a step than the lane itself ever has.
    fn limit(&self, supplier: Supplier) -> f64 {
        GRACE + SLACK * self.longest_step.max(self.own_time(supplier.batch_rows))
    }

    fn own_time(&self, rows: u32) -> f64 {
        self.own_seconds * f64::from(rows) / self.own_rows.max(1) as f64
    }
}
