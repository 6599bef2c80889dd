//! Finds workers that have stopped or hang.
//!
//! What counts is the time since a worker last moved on to another sample, so a long task of many
//! slow samples is never done twice.

use std::time::Duration;

use super::peer::WorkerInspector;
use super::state::Feed;
use crate::protocol::ToTrainer;

/// A worker whose process is stopped loses its tasks after this long.
const STOPPED_DEADLINE: Duration = Duration::from_millis(300);
/// The least time at one sample before another worker tries it too. A trainer in company should
/// not wait long for a neighbour's worker.
const LONE_DEADLINE: Duration = Duration::from_secs(10);
const SHARED_DEADLINE: Duration = Duration::from_secs(3);
/// The same while nothing is known of how long a task takes.
const FIRST_DEADLINE: Duration = Duration::from_secs(60);
/// The least time at one sample before the worker's trainer is told.
const REPORT_AFTER: Duration = Duration::from_secs(10);
/// A worker that is not ready by then no longer keeps standby workers idle.
const START_DEADLINE: Duration = Duration::from_secs(1);

impl Feed {
    pub(super) fn find_stalls(&mut self, elapsed: Duration, inspector: &mut dyn WorkerInspector) {
        let usual = self.costs.slowest().map(|slowest| 3 * slowest);
        let least = match usual {
            None => FIRST_DEADLINE,
            Some(_) if self.trainers.len() > 1 => SHARED_DEADLINE,
            Some(_) => LONE_DEADLINE,
        };
        let timeouts = self.trainers.values().filter_map(|trainer| trainer.profile.timeout);
        let least = timeouts.fold(least, |least, timeout| least.min(timeout / 2));
        let usual = usual.unwrap_or_default();

        for id in self.pool.workers.keys().copied().collect::<Vec<_>>() {
            let Some(worker) = self.pool.workers.get_mut(&id) else { continue };
            let (progress, is_at_work) =
                (inspector.progress(worker.progress_region()), worker.is_at_work());
            let still = &mut worker.stillness;
            let has_moved = std::mem::replace(&mut still.progress, progress) != progress;
            still.duration =
                if has_moved || !is_at_work { Duration::ZERO } else { still.duration + elapsed };
            let is_local = worker.loan.host == 0;
            let is_stopped = still.duration >= STOPPED_DEADLINE
                && is_local
                && inspector.is_stopped(worker.loan.pid);
            if is_stopped {
                // A stop is no hang, and must not count as one when the worker goes on.
                (still.duration, worker.was_stopped) = (Duration::ZERO, true);
            }
            let (duration, number, owner) = (still.duration, worker.loan.number, worker.owner);
            let is_leaving = worker.is_leaving;
            let timeout = owner.and_then(|owner| self.trainers.get(&owner)?.profile.timeout);
            let has_recovered = still.reported.take_if(|reported| duration < *reported).is_some();
            let is_news = |after: Duration| duration >= after && still.reported < Some(after);
            let is_stuck = is_news(usual.max(REPORT_AFTER))
                || timeout.is_some_and(|timeout| is_news(timeout.max(usual)));
            if is_stuck {
                still.reported = Some(duration);
            }

            if !worker.is_ready {
                worker.is_stalled |= is_stopped || duration >= START_DEADLINE;
            } else if is_at_work && !worker.is_stalled {
                // The deadline doubles with each overrun, or a sample that hangs for everyone
                // would soon have taken every worker.
                let block = self.pool.block_at(id, progress);
                let overruns = block.as_ref().map_or(0, |block| block.overruns.get());
                let is_overdue = duration >= usual.max(least) * (1 << overruns.min(16));
                block.filter(|_| is_overdue).inspect(|block| block.overruns.set(overruns + 1));
                if is_stopped || is_overdue {
                    self.pool.stall(id, &mut self.store);
                }
            }
            if let Some(owner) = owner.filter(|_| !is_leaving && (is_stuck || has_recovered)) {
                let task = is_stuck.then(|| self.pool.describe(id, owner, inspector));
                self.tell(owner, ToTrainer::Stuck(number, task));
            }
        }
    }
}
