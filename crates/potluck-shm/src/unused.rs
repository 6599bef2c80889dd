//! Which pages of an arena have been free for long enough to go back to the system.
//!
//! Fresh pages are slow to fill, so a page stays if it was in use at any time in the last period.
//! A busy feed reuses its pages far more often than that, and loses none.

use std::ops::Range;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;

/// Pages are tracked in groups of this size, which is a multiple of every usual page size.
const GROUP_BYTES: u64 = 64 << 10;
const PERIOD: Duration = Duration::from_secs(2);
/// Releasing takes the kernel time, so the event loop does a little of it and then pauses.
const GROUPS_AT_ONCE: usize = 128;
const PAUSE: Duration = Duration::from_millis(15);

/// Each set has one bit for each group of pages.
#[derive(Debug, Default)]
pub struct UnusedPages {
    /// The groups that were allocated, and have not been released since.
    held: FixedBitSet,
    /// The groups that have been in use during this period.
    recent: FixedBitSet,
    /// The groups that are held, and were free throughout the last period and since.
    due: FixedBitSet,
    period_end: Option<Instant>,
    pause_end: Option<Instant>,
}

fn groups(bytes: Range<u64>) -> Range<usize> {
    (bytes.start / GROUP_BYTES) as usize..bytes.end.div_ceil(GROUP_BYTES) as usize
}

impl UnusedPages {
    pub fn allocated(&mut self, bytes: Range<u64>) {
        let groups = groups(bytes);
        for set in [&mut self.held, &mut self.recent, &mut self.due] {
            set.grow(groups.end);
        }
        self.held.insert_range(groups.clone());
        self.recent.insert_range(groups.clone());
        self.due.remove_range(groups);
    }

    /// Calls `release` with some of the ranges that are due, and returns the time until there may
    /// be more. `in_use` are the ranges that are allocated now.
    pub fn release(
        &mut self,
        now: Instant,
        in_use: impl Iterator<Item = Range<u64>>,
        mut release: impl FnMut(Range<u64>),
    ) -> Duration {
        if self.period_end.is_none_or(|end| now >= end) {
            (self.period_end, self.pause_end) = (Some(now + PERIOD), Some(now));
            self.due.clone_from(&self.held);
            self.due.difference_with(&self.recent);
            self.recent.clear();
            in_use.for_each(|bytes| self.recent.insert_range(groups(bytes)));
        }
        if self.pause_end.is_some_and(|end| now >= end) {
            let some: Vec<_> = self.due.ones().take(GROUPS_AT_ONCE).collect();
            for run in some.chunk_by(|group, next| group + 1 == *next) {
                let run = run[0]..run[0] + run.len();
                release(run.start as u64 * GROUP_BYTES..run.end as u64 * GROUP_BYTES);
                self.held.remove_range(run.clone());
                self.due.remove_range(run);
            }
            self.pause_end = (some.len() == GROUPS_AT_ONCE).then_some(now + PAUSE);
        }
        self.pause_end.or(self.period_end).map_or(PERIOD, |next| next - now)
    }
}
