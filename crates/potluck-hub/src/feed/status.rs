//! The answer to `potluck status`, `top` and `doctor`.

use std::collections::BTreeMap;

use super::state::Feed;
use crate::protocol::{FeedStatus, TrainerStatus, WorkerStatus};

impl Feed {
    pub fn status(&self) -> FeedStatus {
        let (mut workers, mut lent) = (Vec::new(), BTreeMap::<_, u32>::new());
        for worker in self.pool.workers.values().filter(|worker| !worker.loan.standby) {
            *lent.entry(worker.owner).or_default() += 1;
            workers.push(WorkerStatus {
                pid: worker.loan.pid,
                trainer_pid: worker.owner.and_then(|owner| Some(self.trainers.get(&owner)?.pid)),
                state: worker.state(),
            });
        }
        let differences = self.seen_names.differences();
        let trainers = self.trainers.iter().filter(|(_, trainer)| !trainer.lends_only);
        let trainers = trainers.map(|(id, trainer)| TrainerStatus {
            id: *id,
            pid: trainer.pid,
            job: trainer.reader.taker.job,
            workers: lent.get(&Some(*id)).copied().unwrap_or(0),
            rank: trainer.profile.rank,
            is_admitted: trainer.audit.is_admitted(),
            repeats: trainer.profile.repeats,
            may_reorder: trainer.profile.may_reorder,
            cannot_share: trainer.profile.cannot_share,
            stream_difference: differences.get(&trainer.reader.taker.job).copied(),
            delivered: trainer.counts.rows(),
            hits: trainer.counts.hits,
            misses: trainer.counts.misses,
            skipped: trainer.counts.skipped,
            activity: self.counters.activity(*id),
        });
        let founder = self.founder.as_ref();
        let cpus = self.pool.cpus.values().map(|of_host| of_host.len() as u32).sum();
        let reuse = (self.prepared > 0).then(|| self.counts.rows() as f64 / self.prepared as f64);
        let spent = self.counters.work.cpu_seconds;
        FeedStatus {
            delivered_per_prepared: reuse,
            cpu_seconds_saved: reuse.map_or(0.0, |reuse| (reuse - 1.0).max(0.0) * spent),
            useful_workers: self.costs.workers_per_cpu().map(|each| each * f64::from(cpus)),
            name: founder.map(|join| join.share.clone()).unwrap_or_default(),
            order: founder.map(|join| join.order.clone()).unwrap_or_default(),
            pipeline: founder.map(|join| join.pipeline.clone()).unwrap_or_default(),
            hub_pid: std::process::id(),
            window_bytes: self.store.window.bytes(),
            window_limit: self.store.window.max_bytes(),
            shared_bytes: self.memory.in_use(),
            prepared: self.prepared,
            checked: self.budget.checked_rows,
            delivered: self.counts.rows(),
            hits: self.counts.hits,
            misses: self.counts.misses,
            cpus,
            work: self.counters.work,
            worker_restarts: self.counters.worker_restarts,
            task_retries: self.counters.task_retries,
            trainers: trainers.collect(),
            workers,
        }
    }
}
