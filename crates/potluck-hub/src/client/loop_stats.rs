//! How a training loop spends its time, and how its hub gets to know.
//!
//! The loop only writes to memory. The receiver passes that on with its beat, if anything changed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::protocol::{Activity, ToHub};

/// One loader's statistics, which outlive sessions and hubs. There is no lock for a fork to
/// inherit.
#[derive(Debug, Default)]
pub struct LoopStats {
    first_call: OnceLock<Instant>,
    /// Nanoseconds spent in `next()`. During a call the clock is taken off, which makes it
    /// negative. So one word says both how long the loop has waited and whether it still does.
    waited: AtomicI64,
    samples: AtomicU64,
    pass: AtomicU64,
    batches: AtomicU64,
    /// 0 if unknown.
    pass_batches: AtomicU64,
    hub_restarts: AtomicU64,
}

impl LoopStats {
    /// Nanoseconds since the first call, plus one: always more than the loop has waited.
    fn clock(&self) -> i64 {
        self.first_call.get().map_or(0, |first| first.elapsed().as_nanos() as i64) + 1
    }

    /// The time waited, and the clock.
    fn times(&self) -> (i64, i64) {
        let (waited, clock) = (self.waited.load(Relaxed), self.clock());
        (if waited < 0 { waited + clock } else { waited }, clock)
    }

    /// The loop calls `next()`.
    pub fn enter(&self) {
        self.first_call.get_or_init(Instant::now);
        let (waited, clock) = self.times();
        self.waited.store(waited - clock, Relaxed);
    }

    /// `next()` returns or raises. `samples` counts all that the loader has ever delivered.
    pub fn leave(&self, samples: u64) {
        self.waited.store(self.times().0, Relaxed);
        if self.samples.swap(samples, Relaxed) != samples {
            self.batches.fetch_add(1, Relaxed);
        }
    }

    /// A pass begins, or goes on after `batches`.
    pub fn begin(&self, pass: u64, batches: u64, pass_batches: Option<u64>) {
        self.pass.store(pass, Relaxed);
        self.batches.store(batches, Relaxed);
        self.pass_batches.store(pass_batches.unwrap_or(0), Relaxed);
    }

    /// The statistics as of now.
    pub fn activity(&self) -> Activity {
        let (waited, clock) = self.times();
        Activity {
            running_seconds: (clock - 1) as f64 / 1e9,
            waited_seconds: waited as f64 / 1e9,
            samples: self.samples.load(Relaxed),
            pass: self.pass.load(Relaxed),
            batches: self.batches.load(Relaxed),
            pass_batches: Some(self.pass_batches.load(Relaxed)).filter(|batches| *batches > 0),
            hub_restarts: self.hub_restarts.load(Relaxed),
        }
    }
}

/// Reports a loader's statistics to each hub that its session joins.
#[derive(Debug, Default)]
pub(super) struct Reporter {
    pub loop_stats: Arc<LoopStats>,
    has_had_a_hub: bool,
    /// The waiting time in the last report. Every call of `next()` changes it.
    reported: Option<f64>,
}

impl Reporter {
    /// Returns whether this hub takes the place of an earlier one.
    pub fn joined(&mut self) -> bool {
        let is_successor = std::mem::replace(&mut self.has_had_a_hub, true);
        if is_successor {
            tracing::warn!("continuing with a new hub");
        }
        self.loop_stats.hub_restarts.fetch_add(is_successor.into(), Relaxed);
        self.reported = None;
        is_successor
    }

    pub fn news(&mut self) -> Option<ToHub> {
        let activity = self.loop_stats.activity();
        let waited = activity.waited_seconds;
        (self.reported.replace(waited) != Some(waited)).then_some(ToHub::Report(activity))
    }
}
