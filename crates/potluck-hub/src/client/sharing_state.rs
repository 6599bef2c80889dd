//! The life cycle of a trainer's sharing, as a pure state machine.
//!
//! The trainer reports each [`Change`] to [`SharingState::after`], keeps the new state, and carries
//! out the [`Action`]. The Python loader does that, and so does the simulation's trainer.
//!
//! ```text
//! Outside ── WorkersStarted ──▶ Sharing ── BeganFused ──▶ Isolated
//!    ▲                           │   ▲                      │   │
//!    │                 PassEnded ▼   │ WorkersStarted       │   │
//!    │                          Resting ◀──── PassEnded ────┘   │
//!    └──────────────────────── CompanyArrived ──────────────────┘
//! ```
//!
//! From any state, a trainer goes `Outside` when the audit dismisses it, when its workers are out
//! of date, and when its session is closed.

use crate::protocol::{Cause, Mismatch};

/// Jobs with one fingerprint can still make different samples, which the audit then finds. So a
/// fingerprint has several feeds, and the group says which of them a trainer joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// Every job begins in group 0. A newcomer that differs from one group tries the next.
    Numbered(u8),
    /// A feed with a random name, which no other job finds. `potluck status` still shows it.
    Alone(u64),
}

impl Group {
    /// How many numbered groups there are.
    pub const COUNT: u8 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharingState {
    /// It has no session. Before it reads on, it takes its fingerprint and joins this group.
    Outside(Group),
    /// It lends its workers to the group's feed, and asks that feed for its batches.
    Sharing(Group),
    /// It has had no company, so its workers fetch and collate in one task, which saves a copy.
    /// `collate_fn` may thus have changed their datasets, and they must serve nobody else.
    Isolated(Group),
    /// It asks for nothing, but keeps its session, so that the feed and its window stay.
    Resting(Group),
}

/// Something that happens to a trainer.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// It has lent new workers, through a new session or the one that it kept.
    WorkersStarted,
    /// It has begun a pass with [`Collation::Fused`](crate::protocol::Collation::Fused).
    BeganFused,
    /// A trainer of another job has joined the feed.
    CompanyArrived,
    /// The pass is over or abandoned, and the workers are not persistent.
    PassEnded,
    /// A check of the audit has failed. `entropy` is a random number, which names a feed of the
    /// trainer's own if it needs one.
    Mismatch { mismatch: Mismatch, entropy: u64 },
    /// A file that the feed has read has changed, or the fingerprint no longer covers the dataset.
    Outdated,
    /// A loader without workers has found that its helper process cannot stand in for its own.
    NeedsOwnProcess,
    /// The script has closed the loader, or an error has ended the session.
    Closed,
}

/// What the trainer must do about a [`Change`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Continue,
    /// End the workers, and keep the session.
    Rest,
    /// End the workers and the session.
    Leave,
    /// Give up the open requests, and ask the same feed for the rest of the pass.
    AskAgain,
    /// Leave, take the fingerprint again, and read the rest of the pass with new workers.
    Rejoin,
    /// Rest, and read the rest of the pass in the trainer's own process.
    ReadHere,
}

impl Action {
    /// The name by which the Python loader knows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Continue => "continue",
            Self::Rest => "rest",
            Self::Leave => "leave",
            Self::AskAgain => "ask again",
            Self::Rejoin => "rejoin",
            Self::ReadHere => "read here",
        }
    }
}

impl Default for SharingState {
    fn default() -> Self {
        Self::Outside(Group::Numbered(0))
    }
}

impl SharingState {
    pub fn group(self) -> Group {
        let (Self::Outside(group)
        | Self::Sharing(group)
        | Self::Isolated(group)
        | Self::Resting(group)) = self;
        group
    }

    #[must_use]
    pub fn after(self, change: &Change) -> (Self, Action) {
        use SharingState::{Isolated, Outside, Resting, Sharing};

        let group = self.group();
        match (self, change) {
            (_, Change::WorkersStarted) => (Sharing(group), Action::Continue),
            (_, Change::Closed) => (Outside(group), Action::Leave),
            (Outside(_), _) | (Resting(_), Change::PassEnded) => (self, Action::Continue),
            (_, Change::PassEnded) => (Resting(group), Action::Rest),
            (_, Change::NeedsOwnProcess) => (Resting(group), Action::ReadHere),
            (Sharing(_), Change::BeganFused) => (Isolated(group), Action::Continue),
            (Isolated(_), Change::CompanyArrived) | (_, Change::Outdated) => {
                (Outside(group), Action::Rejoin)
            }
            (_, Change::BeganFused | Change::CompanyArrived) => (self, Action::Continue),
            (_, Change::Mismatch { mismatch, entropy }) if mismatch.must_leave => {
                (Outside(next_group(group, mismatch, *entropy)), Action::Rejoin)
            }
            (_, Change::Mismatch { .. }) => (self, Action::AskAgain),
        }
    }
}

/// A newcomer whose rows are reproducible may agree with other jobs that were turned away. Any
/// other trainer would fail the audit everywhere, or has changed in mid-run, and so works alone.
fn next_group(group: Group, mismatch: &Mismatch, entropy: u64) -> Group {
    let repeats = matches!(&mismatch.cause, Cause::Differs(verdict) if verdict.repeats);
    match group {
        Group::Numbered(number)
            if repeats && !mismatch.was_admitted && number < Group::COUNT - 1 =>
        {
            Group::Numbered(number + 1)
        }
        _ => Group::Alone(entropy),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Verdict;

    fn dismissal(repeats: bool, was_admitted: bool) -> Change {
        let cause = Cause::Differs(Verdict { difference: String::new(), repeats });
        Change::Mismatch {
            mismatch: Mismatch { cause, must_leave: true, was_admitted },
            entropy: 7,
        }
    }

    #[test]
    fn a_newcomer_that_differs_tries_each_group_and_then_works_alone() {
        let mut state = SharingState::default();
        for number in 0..Group::COUNT {
            assert_eq!(state, SharingState::Outside(Group::Numbered(number)));
            state = state.after(&Change::WorkersStarted).0.after(&dismissal(true, false)).0;
        }
        assert_eq!(state, SharingState::Outside(Group::Alone(7)));
    }

    #[test]
    fn a_trainer_that_has_changed_or_does_not_repeat_works_alone_at_once() {
        for change in [dismissal(true, true), dismissal(false, false)] {
            let after = SharingState::Sharing(Group::Numbered(0)).after(&change);
            assert_eq!(after, (SharingState::Outside(Group::Alone(7)), Action::Rejoin));
        }
    }
}
