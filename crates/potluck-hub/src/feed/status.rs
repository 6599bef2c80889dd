//! What a feed counts for those who watch it. No decision depends on any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::block::{Block, Job};
use super::{Feed, PeerId};
use crate::protocol::{
    Activity, FeedStatus, Loan, TaskTime, TrainerStatus, WorkDone, WorkerStatus,
};

#[derive(Debug, Default)]
pub struct Counters {
    work: WorkDone,
    worker_restarts: u64,
    task_retries: u64,
    trainers: BTreeMap<PeerId, Record>,
}

#[derive(Debug, Default)]
struct Record {
    activity: Activity,
    /// The numbers of all the workers that it has lent.
    lent: BTreeSet<u32>,
}

impl Counters {
    pub fn reported(&mut self, trainer: PeerId, activity: Activity) {
        self.trainers.entry(trainer).or_default().activity = activity;
    }

    pub fn lent(&mut self, trainer: PeerId, loan: &Loan) {
        let lent = &mut self.trainers.entry(trainer).or_default().lent;
        if !loan.standby && !lent.insert(loan.number) {
            tracing::warn!(trainer, worker_pid = loan.pid, "a worker was restarted");
            self.worker_restarts += 1;
        }
    }

    /// The workers that it lends next are no restarts.
    pub fn rested(&mut self, trainer: PeerId) {
        self.trainers.entry(trainer).or_default().lent.clear();
    }

    pub fn assigned(&mut self, block: &Block) {
        self.task_retries += u64::from(block.was_assigned.replace(true));
    }

    pub fn finished(&mut self, block: &Block, effort: TaskTime, took: Duration) {
        // One NaN or infinity would spoil a sum for ever.
        let seconds = |said: f32| if said.is_finite() { said.max(0.0).into() } else { 0.0 };
        let (cpu, blocked) = (seconds(effort.cpu), seconds(effort.blocked));
        if matches!(block.job, Job::Collate { .. }) {
            self.work.collate_seconds += cpu + blocked;
        } else {
            self.work.cpu_seconds += cpu;
            self.work.blocked_seconds += blocked;
        }
        self.work.busy_seconds += took.as_secs_f64();
    }

    pub fn left(&mut self, peer: PeerId) {
        self.trainers.remove(&peer);
    }
}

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
        let trainers = self.trainers.iter().filter(|(_, trainer)| !trainer.lends_only);
        let trainers = trainers.map(|(id, trainer)| TrainerStatus {
            id: *id,
            pid: trainer.pid,
            workers: lent.get(&Some(*id)).copied().unwrap_or(0),
            is_admitted: trainer.audit.is_admitted(),
            repeats: trainer.profile.repeats,
            delivered: trainer.counts.rows(),
            hits: trainer.counts.hits,
            misses: trainer.counts.misses,
            skipped: trainer.counts.skipped,
            activity: self.counters.trainers.get(id).map(|r| r.activity).unwrap_or_default(),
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
