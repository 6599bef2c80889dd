//! How far behind the others a trainer in fixed order is.
//!
//! Such a trainer can use only the rows at its own position. So the window keeps all that follows
//! the last row which it took from another trainer, even past the window's usual size. A trainer
//! that has just joined keeps the whole window. For a feed's first trainer that means its first
//! rows, which a job needs that starts a little later.

use std::time::Duration;

use potluck_core::window::Cursor;

/// A trainer that has found no row of another for this long does not follow one.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Lag {
    pub place: Cursor,
    pub since: Duration,
}

impl Lag {
    /// Whether keeping the rows from its place on can still help. Once the window's limit has
    /// pushed that place out, the trainer is too far behind to reach the rest.
    pub fn holds(self, window_start: Cursor, now: Duration) -> bool {
        self.place >= window_start && now.saturating_sub(self.since) < PATIENCE
    }
}
