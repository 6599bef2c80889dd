//! When to try again, and when to give up.

use std::time::Duration;

use crate::ErrorKind;

/// Retries `Unavailable` at a steady pace, within a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retrier {
    /// No attempt begins later than this after the first.
    pub max_time: Duration,
    /// The pause between two attempts.
    pub delay: Duration,
}

impl Default for Retrier {
    fn default() -> Self {
        Self { max_time: Duration::from_millis(10), delay: Duration::from_micros(100) }
    }
}

impl Retrier {
    /// How long to pause after a failed attempt, or `None` to give its error back.
    /// `elapsed` counts from the start of the first attempt.
    pub fn pause(&self, failure: ErrorKind, elapsed: Duration) -> Option<Duration> {
        let has_time = elapsed.saturating_add(self.delay) < self.max_time;
        (failure == ErrorKind::Unavailable && has_time).then_some(self.delay)
    }
}
