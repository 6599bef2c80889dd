//! What a feed counts for those who watch it. No decision depends on any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::block::Block;
use super::peer::PeerId;
use crate::protocol::{Activity, Loan, TaskKind, TaskTime, WorkDone};

#[derive(Debug, Default)]
pub struct Counters {
    pub work: WorkDone,
    pub worker_restarts: u64,
    pub task_retries: u64,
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

    pub fn activity(&self, trainer: PeerId) -> Activity {
        self.trainers.get(&trainer).map(|record| record.activity).unwrap_or_default()
    }

    pub fn lent(&mut self, trainer: PeerId, loan: &Loan) {
        let lent = &mut self.trainers.entry(trainer).or_default().lent;
        if !loan.standby && !lent.insert(loan.number) {
            tracing::warn!(trainer, worker_pid = loan.pid, "a worker was restarted");
            self.worker_restarts += 1;
        }
    }

    /// The trainer has ended its workers, so its next ones do not count as restarts.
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
        if matches!(block.task, TaskKind::Collate { .. }) {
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
