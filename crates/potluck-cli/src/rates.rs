//! What a feed did between two snapshots.

use potluck_hub::protocol::{FeedStatus, TrainerStatus, WorkDone};

use crate::snapshot::Snapshot;

/// A trainer that spends this share of its time in `next()` is held back by its input.
pub const INPUT_BOUND: f64 = 0.1;

/// One feed's figures, each per second.
#[derive(Clone, Debug, Default)]
pub struct FeedRates {
    pub prepared: f64,
    pub delivered: f64,
    pub cpus_saved: f64,
    pub work: WorkDone,
    /// In the order of the feed's trainers. `None` for one that has only just begun.
    pub trainers: Vec<Option<TrainerRates>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TrainerRates {
    pub samples: f64,
    /// The share of its time that it spent in `next()`.
    pub waiting: f64,
}

impl FeedRates {
    /// `None` if the feed's hub is newer than `earlier`.
    pub fn of(feed: &FeedStatus, now: &Snapshot, earlier: &Snapshot) -> Option<Self> {
        let before = earlier.all_feeds().find(|before| {
            (before.hub_pid, &before.pipeline.fingerprint)
                == (feed.hub_pid, &feed.pipeline.fingerprint)
        })?;
        let seconds = now.at.duration_since(earlier.at).as_secs_f64();
        let rate = |now: f64, before: f64| ratio(now - before, seconds);
        let (work, work_before) = (feed.work, before.work);
        let trainer = |now: &TrainerStatus| {
            let before = before.trainers.iter().find(|before| before.id == now.id)?;
            // The wait for the first batch says nothing of the later ones.
            let is_starting = before.activity.samples == 0 && now.activity.samples > 0;
            (!is_starting).then(|| TrainerRates::between(before, now))
        };
        Some(Self {
            prepared: rate(feed.prepared as f64, before.prepared as f64),
            delivered: rate(feed.delivered as f64, before.delivered as f64),
            cpus_saved: rate(feed.cpu_seconds_saved, before.cpu_seconds_saved),
            work: WorkDone {
                cpu_seconds: rate(work.cpu_seconds, work_before.cpu_seconds),
                blocked_seconds: rate(work.blocked_seconds, work_before.blocked_seconds),
                collate_seconds: rate(work.collate_seconds, work_before.collate_seconds),
                busy_seconds: rate(work.busy_seconds, work_before.busy_seconds),
            },
            trainers: feed.trainers.iter().map(trainer).collect(),
        })
    }
}

impl TrainerRates {
    /// Uses the trainer's own clock. One that does not call `next()` reports nothing, and gets 0.
    fn between(before: &TrainerStatus, now: &TrainerStatus) -> Self {
        let (before, now) = (before.activity, now.activity);
        let seconds = now.running_seconds - before.running_seconds;
        Self {
            samples: ratio(now.samples as f64 - before.samples as f64, seconds),
            waiting: ratio(now.waited_seconds - before.waited_seconds, seconds).min(1.0),
        }
    }
}

/// 0 where there is nothing to divide by.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part.max(0.0) / whole } else { 0.0 }
}
