//! Notices that the other end of a connection has stopped answering, and gets rid of it.
//!
//! Silence is counted in beats and not measured on a clock. A process that was itself stopped
//! for an hour counts one beat when it continues, so it does not blame the other end.

use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use serde::de::DeserializeOwned;

use crate::{Link, Process, SocketClaim};

/// How much silence a [`Watchdog`] allows.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// What is watched, for messages: "the hub".
    pub subject: &'static str,
    pub beat: Duration,
    /// The silent beats that are allowed before the first answer, while a server may be booting.
    pub first_beats: u32,
    pub later_beats: u32,
}

/// On each beat, its owner calls [`beat`](Self::beat) and sends a ping if it needs an answer.
#[derive(Debug)]
pub struct Watchdog {
    patience: Patience,
    pub claim: Option<SocketClaim>,
    /// The server's process, once it has introduced itself.
    pub process: Option<Process>,
    last_beat: Instant,
    silent_beats: u32,
}

impl Watchdog {
    /// If there is a `claim`, a server that stays silent is killed and its socket is removed.
    pub fn new(patience: Patience, claim: Option<SocketClaim>) -> Self {
        Self { patience, claim, process: None, last_beat: Instant::now(), silent_beats: 0 }
    }

    /// Notes a sign of life.
    pub fn heard(&mut self) {
        self.silent_beats = 0;
    }

    /// The time until the next beat, which is zero if one is due.
    pub fn until_beat(&self) -> Duration {
        self.patience.beat.saturating_sub(self.last_beat.elapsed())
    }

    /// Counts one beat, and fails with `Unavailable` if it was one silent beat too many.
    pub fn beat(&mut self, is_answer_owed: bool) -> Result<()> {
        self.last_beat = Instant::now();
        self.silent_beats = self.silent_beats.saturating_add(is_answer_owed.into());
        let Patience { subject, first_beats, later_beats, .. } = self.patience;
        if self.silent_beats <= if self.process.is_some() { later_beats } else { first_beats } {
            return Ok(());
        }
        // A stopped server would otherwise stay for ever. Killing it loses nothing, because clients
        // repeat their requests to its successor.
        if let Some(claim) = &self.claim {
            tracing::warn!(subject, "killing a server that does not answer");
            claim.release();
            self.process.iter().for_each(Process::kill);
        }
        Err(self.no_answer())
    }

    /// Waits for the next message on `link`, but gives up early once `cancelled`.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        link: &mut Link,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<T> {
        while !cancelled() {
            if let Some(message) = link.receive(Some(self.patience.beat))? {
                self.heard();
                return Ok(message);
            }
            self.beat(true)?;
        }
        Err(self.no_answer())
    }

    fn no_answer(&self) -> Error {
        Error::unavailable(format!("{} does not answer", self.patience.subject))
    }
}
