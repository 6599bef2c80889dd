//! What a feed does when a peer speaks or leaves, and when time passes.

use std::time::Duration;

use potluck_core::{Error, Result};
use rand::RngExt;

use super::block::{Prepared, Worked};
use super::lag::Lag;
use super::members::{self, Members};
use super::pass_seeds::PassSeeds;
use super::peer::{Outgoing, PeerId, WorkerInspector};
use super::state::Feed;
use super::store::Store;
use super::stream_names::SeenNames;
use super::trainer::Trainer;
use super::workers::Worker;
use crate::protocol::{
    Cause, Collation, Join, Loan, MAX_TRAINERS, Outcome, PassSettings, Pong, TaskId, TaskTime,
    ToHub, ToTrainer, ToWorker, Welcome,
};

impl Feed {
    /// Handles any message but `Lend`. After an error, [`expel`](Self::expel) the peer.
    pub fn handle(
        &mut self,
        peer: PeerId,
        message: ToHub,
        now: Duration,
        inspector: &mut dyn WorkerInspector,
    ) -> Result<()> {
        let unexpected = || Error::invalid("a message came from the wrong kind of peer");
        let trainer = self.trainers.get_mut(&peer).ok_or_else(unexpected);
        match message {
            ToHub::Join(join) if trainer.is_err() => self.join(peer, join, now)?,
            ToHub::Join(_) | ToHub::Lend(_) => return Err(unexpected()),
            ToHub::Begin(pass) => trainer.map(drop).map(|()| self.begin(peer, pass))?,
            ToHub::Rest => {
                let trainer = trainer?;
                trainer.begin(PassSettings::default());
                trainer.audit.rest();
                self.pool.take_back(peer);
                self.counters.rested(peer);
            }
            ToHub::Request(id, request) => trainer?.request(id, request, now)?,
            ToHub::Substitute(id, substitutes) => {
                let batch = trainer?.batches.get_mut(&id).ok_or_else(unexpected)?;
                batch.substitute(substitutes, &mut self.store, peer)?;
            }
            ToHub::Release(id) => trainer?.release(id),
            ToHub::ProposeSeed(proposal) => {
                let agreed = self.pass_seeds.agree(trainer?.reader.taker.job, proposal);
                self.tell(peer, ToTrainer::Seed(agreed));
            }
            ToHub::Ping => {
                let trainer = trainer?;
                let unfinished = trainer.claims().find(|claim| !claim.block.is_prepared());
                let mut pending_task =
                    unfinished.map(|claim| self.pool.pending_task(&claim.block, peer, inspector));
                if let Some(then) = trainer.streams.last_detour {
                    let since = now.saturating_sub(then).as_secs_f32();
                    pending_task.get_or_insert_default().since_detour = Some(since);
                }
                self.tell(peer, ToTrainer::Pong(Pong { prepared: self.prepared, pending_task }));
            }
            ToHub::Report(activity) => trainer.map(|_| self.counters.reported(peer, activity))?,
            ToHub::Ready(cpus) => self.pool.mark_ready(peer, cpus)?,
            ToHub::Enlarge(bytes) => {
                let region = self.pool.enlarge(peer, bytes, &self.memory)?;
                self.outbox.push((peer, Outgoing::Worker(ToWorker::Enlarged(region))));
            }
            ToHub::Done(task, outcome, effort) => self.done(peer, task, outcome, effort, now)?,
            ToHub::Status => self.tell(peer, ToTrainer::Status(self.status())),
        }
        Ok(())
    }

    fn join(&mut self, peer: PeerId, mut join: Join, now: Duration) -> Result<()> {
        if self.trainers.len() >= MAX_TRAINERS {
            return Err(Error::invalid(format!("a feed takes at most {MAX_TRAINERS} trainers")));
        }
        let cursor = join.cursor.filter(|(hub, _)| *hub == self.id).map_or(0, |(_, cursor)| cursor);
        let mut trainer = Trainer::new(peer, &mut join, cursor.min(self.store.window.end()), now)?;
        if !join.lends_only {
            self.extend_union(&trainer.reader.members);
        }
        trainer.reader.cursor = trainer.reader.cursor.max(self.union_since);
        if self.founder.is_none() {
            self.store = Store::new(join.window_bytes);
            self.founder = Some(join.clone());
        }
        if trainer.profile.lets_window_grow && !join.lends_only {
            trainer.lag = Some(Lag { place: self.store.window.start(), since: now });
        }
        if self.trainers.is_empty() {
            // A job that starts alone must get the seeds that it proposes, so that its run repeats.
            self.pass_seeds = PassSeeds::default();
            // Nor are the jobs of an earlier sweep its neighbours.
            self.seen_names = SeenNames::default();
        }
        let is_other_job =
            |other: &Trainer| !other.lends_only && other.reader.taker.job != join.job;
        let has_company = !join.lends_only && self.trainers.values().any(is_other_job);
        let others = self.trainers.values().filter(|t| !t.lends_only).map(|t| t.pid).collect();
        self.trainers.insert(peer, trainer);
        self.limit_window();
        let welcome = Welcome {
            has_company,
            hub_id: self.id,
            window_bytes: self.store.usual_bytes,
            trainers: others,
            workers: self.status().workers.len() as u32,
        };
        self.tell(peer, ToTrainer::Welcome(welcome));
        for (id, trainer) in self.trainers.iter_mut().filter(|_| has_company) {
            if !std::mem::replace(&mut trainer.has_had_company, true) && *id != peer {
                self.outbox.push((*id, Outgoing::Trainer(ToTrainer::Company)));
            }
        }
        Ok(())
    }

    fn members(&self) -> impl Iterator<Item = &Members> {
        self.trainers.values().filter(|t| !t.lends_only).map(|trainer| &trainer.reader.members)
    }

    fn extend_union(&mut self, new: &Members) {
        if self.union.is_none() && self.members().all(|members| members == new) {
            return;
        }
        let mut union = self.union.take().unwrap_or_else(|| members::union(self.members(), None));
        if !new.is_within(&union) {
            union = members::union(std::iter::once(new), Some(&union));
            self.union_since = self.store.window.end();
            let salt = self.rng.random();
            self.trainers.values_mut().for_each(|trainer| trainer.reader.widen(&union, salt));
        }
        self.union = Some(union);
    }

    /// The window is what the first trainer asked for, unless another cannot afford that. It may
    /// grow as far as all can afford, unless one of them has chosen a size.
    fn limit_window(&mut self) {
        let asked = self.founder.as_ref().map_or(0, |founder| founder.window_bytes);
        let profiles = || self.trainers.values().map(|trainer| &trainer.profile);
        let affordable = profiles().filter_map(|profile| profile.window_limit).min();
        let usual = affordable.map_or(asked, |bytes| bytes.min(asked));
        let may_grow = profiles().all(|profile| profile.lets_window_grow);
        self.store.limit_window(usual, affordable.filter(|_| may_grow).unwrap_or(usual));
    }

    fn begin(&mut self, peer: PeerId, pass: PassSettings) {
        let Some(trainer) = self.trainers.get_mut(&peer) else { return };
        let (is_fused, checks_files) = (pass.collation == Collation::Fused, pass.checks_files);
        trainer.begin(pass);
        trainer.streams.file_changes.before_pass = self.file_changes;
        self.union.iter().for_each(|union| trainer.reader.widen(union, self.rng.random()));
        if is_fused {
            self.isolate(peer);
        } else if checks_files {
            self.check_files(peer);
        }
    }

    /// Handles `Lend`: `worker` is the connection that came with it.
    pub fn lend(&mut self, trainer: PeerId, worker: PeerId, loan: Loan) -> Result<()> {
        let Some(Trainer { audit, streams, .. }) = self.trainers.get_mut(&trainer) else {
            return Err(Error::invalid("only a trainer can lend a worker"));
        };
        audit.is_resting = false;
        streams.note_new_worker(self.file_changes);
        let is_pooled = audit.is_admitted();
        self.counters.lent(trainer, &loan);
        let progress = self.pool.add_worker(worker, trainer, loan, is_pooled, &self.memory)?;
        self.outbox.push((worker, Outgoing::Worker(ToWorker::Welcome(progress))));
        Ok(())
    }

    fn done(
        &mut self,
        peer: PeerId,
        task: TaskId,
        outcome: Outcome,
        effort: TaskTime,
        now: Duration,
    ) -> Result<()> {
        let Outcome { bytes, rows, failure, notes } = outcome;
        if let Some(Cause::Samples(failed)) = &failure
            && !failed.is_sorted_by(|a, b| a.0 < b.0)
        {
            return Err(Error::invalid("a worker listed its failures out of order"));
        }
        let (mut attempt, took) = self.pool.answer(peer, task, bytes, now)?;
        self.pool.note_lane_state(peer, &notes.lane_state);
        let kept_files = self.note_files(peer, task, &notes.files, notes.kept_files);
        let Some(block) = attempt.block.upgrade() else { return Ok(()) };
        self.counters.finished(&block, effort, took);
        let planned = if rows > 0 { block.samples() } else { 0 };
        let samples = notes.step.as_ref().map_or(planned, |report| report.rows_read);
        self.prepared += u64::from(samples);
        if !block.is_prepared() {
            tracing::debug!(block = block.id, worker = peer, rows, bytes, ?took, "prepared");
            attempt.lease.trim(bytes);
            let rows = rows.min(block.samples().max(1));
            let maker = self.pool.workers.get(&peer).map(|worker| worker.lender);
            let (written, files) = (Some((task, attempt.lease)), (notes.files, kept_files));
            block.finish(Prepared {
                maker,
                written,
                rows,
                failure,
                lane_state: notes.lane_state,
                stream_state: notes.stream_state,
                worked: notes.step.map(|report| Box::new(Worked { report: *report, effort, took })),
                files,
            });
            self.costs.observe(samples, bytes, effort, took);
            self.store.reweigh(&block, bytes);
            self.audit_block(&block, effort);
        }
        Ok(())
    }

    /// Stops serving a peer that may still touch its regions. [`leave`](Self::leave) frees them.
    pub fn expel(&mut self, peer: PeerId) {
        if let Some(mut trainer) = self.trainers.remove(&peer) {
            trainer.begin(Default::default());
            trainer.audit = Default::default();
            self.expelled.insert(peer, trainer);
            self.pool.take_back(peer);
            self.limit_window();
            self.store.queues.forget_departed(|lead| self.trainers.contains_key(&lead));
            // A union that is too large is harmless, unless every remaining trainer reads so small
            // a part of it that none would share.
            if let Some(union) = &self.union
                && self.members().all(|members| members.is_small_part_of(union))
            {
                self.union = Some(members::union(self.members(), None));
            }
        }
        let involved =
            |(id, worker): &(&PeerId, &Worker)| **id == peer || worker.owner == Some(peer);
        let workers: Vec<_> =
            self.pool.workers.iter().filter(involved).map(|(id, _)| *id).collect();
        workers.into_iter().for_each(|worker| self.pool.retire(worker, &mut self.store));
    }

    /// Forgets a peer that is dead or has let go of the shared memory.
    pub fn leave(&mut self, peer: PeerId, inspector: &mut dyn WorkerInspector) {
        self.pool.reap(peer, &mut self.store, inspector);
        self.expel(peer);
        self.expelled.remove(&peer);
        self.counters.left(peer);
    }

    /// Looks for overdue tasks and admissions, and for idle trainers.
    pub fn tick(&mut self, now: Duration, inspector: &mut dyn WorkerInspector) {
        // A longer gap means that the hub was asleep or stopped itself, and is no worker's fault.
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        self.find_stalls(gap.min(2 * Self::TICK), inspector);
        let has_company = self.trainers.len() > 1;
        for (id, trainer) in &mut self.trainers {
            trainer.tick(now, has_company);
            trainer
                .audit
                .tick(now, trainer.audit.is_awaited() && self.pool.has_started_worker(*id));
        }
    }

    pub fn is_busy(&self) -> bool {
        let may_idle = |trainer: &Trainer| !trainer.is_idle && self.store.can_shrink();
        self.pool.is_busy()
            || self.is_any_lane_waiting()
            || self.trainers.values().any(|t| t.audit.is_awaited() || may_idle(t))
    }
}
