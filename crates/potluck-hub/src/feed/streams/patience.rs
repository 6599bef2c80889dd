//! How long a lane waits for its supplier.
//!
//! A lane that waits saves work, and one that catches up throws the saving away. So it waits while
//! the supplier is about as fast as it would be itself, and no longer. Only time in which the
//! trainer has none of the lane's batches ready counts as waiting.

use std::time::Duration;

use crate::protocol::TaskTime;

/// A lane puts up with this much lost time, in seconds.
const GRACE: f64 = 0.5;
/// A supplier may take this many times as long as the lane would. Timings are that noisy.
const SLACK: f64 = 2.0;
/// The share of its time that a lane may lose to a supplier's training loop.
const TOLERATED_IDLING: f64 = 0.05;

/// What the awaited supplier is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supplier {
    Working,
    /// It may not go on until its own trainer has.
    Idle,
}

#[derive(Debug, Default)]
pub struct Patience {
    /// The rows that the lane's own worker has read, and how long they took it.
    own_rows: u64,
    own_seconds: f64,
    longest_step: f64,
    /// The seconds lost to working suppliers, and to idle ones.
    lost_to_work: f64,
    lost_to_idling: f64,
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

    /// Another worker has read so many rows that this one would otherwise have had to.
    pub fn note_saved(&mut self, rows: u32) {
        let own = self.own_seconds * f64::from(rows) / self.own_rows.max(1) as f64;
        self.lost_to_work = (self.lost_to_work - SLACK * own).max(0.0);
    }

    pub fn pass_time(&mut self, elapsed: Duration, awaited: Option<Supplier>) {
        let lost = |to| if awaited == Some(to) { elapsed.as_secs_f64() } else { 0.0 };
        let idling = lost(Supplier::Idle) - TOLERATED_IDLING * elapsed.as_secs_f64();
        // The caps let a lane forgive a supplier that has recovered.
        self.lost_to_idling = (self.lost_to_idling + idling).clamp(0.0, GRACE * 1.1);
        self.lost_to_work = (self.lost_to_work + lost(Supplier::Working)).min(self.limit() + GRACE);
    }

    pub fn waits_for(&self, supplier: Supplier) -> bool {
        let waits_for_work = self.lost_to_work < self.limit();
        waits_for_work && (supplier == Supplier::Working || self.lost_to_idling < GRACE)
    }

    fn limit(&self) -> f64 {
        GRACE + SLACK * self.longest_step
    }
}
