//! Decides for each lane of a shared stream whether it takes rows, reads its own, or waits.

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::lane::{LaneId, StreamLane};
use super::patience::Supplier;
use super::rows::LaneKey;
use crate::feed::block::Claim;
use crate::feed::lag::Lag;
use crate::feed::state::Feed;

/// A lane that other lanes could wait for.
#[derive(Debug)]
struct Candidate {
    id: LaneId,
    /// The rows that it would supply first, if it went on.
    reach: std::ops::Range<u64>,
    state: Supplier,
    /// The greatest supplies. All lanes must agree on that, so no two are equal.
    merit: (u64, bool, bool, Reverse<LaneId>),
}

type Candidates = FxHashMap<LaneKey, Vec<Candidate>>;

enum Choice {
    Take(Vec<Claim>),
    Read,
    WaitFor(LaneId, Supplier),
    Nothing,
}

impl Feed {
    pub(in crate::feed) fn advance_streams(&mut self, now: Duration) {
        // A longer gap means that the hub was asleep or stopped, which is no supplier's fault.
        let since = std::mem::replace(&mut self.streams_advanced, now);
        let elapsed = now.saturating_sub(since).min(2 * Self::TICK);
        let ids: Vec<_> = self.lanes().map(|(id, _)| id).collect();
        if ids.is_empty() {
            return self.store.set_aside(0);
        }
        ids.iter().for_each(|id| self.bring_up_to_date(*id, elapsed, now));
        let bytes_ahead = self.lanes().map(|(_, lane)| lane.bytes_ahead()).sum();
        self.store.set_aside(bytes_ahead);

        let (candidates, mut suppliers) = (self.candidates(bytes_ahead), Vec::new());
        for id in ids {
            let (choice, mut awaited) = (self.choose(id, &candidates), None);
            match choice {
                Choice::Take(offer) => self.plan_step(id, offer, now),
                Choice::Read => self.plan_step(id, Vec::new(), now),
                Choice::WaitFor(supplier, state) => awaited = Some((supplier, state)),
                Choice::Nothing => {}
            }
            suppliers.extend(awaited.filter(|(_, state)| *state == Supplier::Working));
            if let Some(trainer) = self.trainers.get_mut(&id.0) {
                trainer.streams.last_detour = awaited.map(|_| now).or(trainer.streams.last_detour);
                trainer.streams.by_worker.entry(id.1).and_modify(|lane| lane.awaited = awaited);
            }
        }
        // These run ahead of their own trainers, unless they are at work already.
        suppliers.into_iter().for_each(|(id, _)| self.plan_step(id, Vec::new(), now));
    }

    pub(in crate::feed) fn is_any_lane_waiting(&self) -> bool {
        self.lanes().any(|(_, lane)| lane.awaited.is_some())
    }

    fn lanes(&self) -> impl Iterator<Item = (LaneId, &StreamLane)> {
        self.trainers.iter().flat_map(|(id, trainer)| {
            trainer.streams.by_worker.iter().map(|(worker, lane)| ((*id, *worker), lane))
        })
    }

    fn bring_up_to_date(&mut self, id: LaneId, elapsed: Duration, now: Duration) {
        let crowding = self.pool.workers_per_cpu();
        let Some(trainer) = self.trainers.get_mut(&id.0) else { return };
        let Some(lane) = trainer.streams.by_worker.get_mut(&id.1) else { return };
        let awaited = lane.awaited.filter(|_| lane.is_starved());
        lane.patience.pass_time(elapsed, awaited.map(|(_, state)| state));
        let (before, was_reading, first) = (lane.status, lane.is_reading(), lane.next().first);
        let block = lane.finish_step(trainer.streams.file_changes, &mut self.store);
        lane.answer(&mut trainer.batches);
        let Some(worked) = block.as_ref().and_then(|it| it.prepared.get()?.worked.as_ref()) else {
            return;
        };
        if let Some(name) = lane.status.name.filter(|_| before.name.is_none() && id.1 == 0) {
            self.seen_names.note(trainer.reader.taker.job, name);
        }
        if was_reading {
            lane.patience.note_own(worked.report.rows_read, worked.effort, worked.took, crowding);
        }
        if was_reading && before.position < first {
            trainer.streams.last_detour = Some(now);
            // It catches up for all who wait for it.
            let lanes = self.trainers.values_mut().flat_map(|it| it.streams.by_worker.values_mut());
            for lane in lanes.filter(|lane| lane.awaited.is_some_and(|(other, _)| other == id)) {
                lane.patience.note_saved(worked.report.rows_read);
            }
        }
    }

    fn candidates(&self, bytes_ahead: u64) -> Candidates {
        let (mut candidates, window_bytes) = (Candidates::default(), self.store.usual_bytes);
        for (id, lane) in self.lanes() {
            let lanes = &self.trainers[&id.0].streams;
            let Some(key) = lane.key(lanes.file_changes) else { continue };
            if !self.pool.can_work(id.0, id.1) {
                continue;
            }
            // What is made ahead cannot be evicted. One trainer gets only a part of the room for
            // it, since it may be stopped.
            let has_room = bytes_ahead < window_bytes / 2
                && lane.bytes_ahead() < window_bytes / 4 / lanes.by_worker.len() as u64;
            let may_go_on = lane.is_asked() || (lane.status.may_run_ahead && has_room);
            let is_working = lane.has_step() || (may_go_on && lane.may_read());
            let (position, next) = (lane.status.position, lane.next());
            let first = position.max(next.first);
            candidates.entry(key).or_default().push(Candidate {
                id,
                reach: first..first.saturating_add(next.rows.into()),
                state: if is_working { Supplier::Working } else { Supplier::Idle },
                merit: (position, lane.is_reading(), is_working, Reverse(id)),
            });
        }
        candidates.values_mut().for_each(|all| all.sort_unstable_by_key(|it| Reverse(it.merit)));
        candidates
    }

    fn choose(&self, id: LaneId, candidates: &Candidates) -> Choice {
        let trainer = &self.trainers[&id.0];
        let lane = &trainer.streams.by_worker[&id.1];
        if lane.has_step()
            || !(lane.is_asked() || lane.is_within_batch() && lane.status.name.is_some())
        {
            return Choice::Nothing;
        }
        let may_take = lane.status.may_take && !lane.is_within_batch() && lane.next().rows > 0;
        let Some(key) = lane.key(trainer.streams.file_changes).filter(|_| may_take) else {
            return Choice::Read;
        };
        if !trainer.file_checks.pending.is_empty() {
            return Choice::Nothing;
        }
        let missing = match self.store.streams.find(key, lane.next()) {
            Ok(offer) => return Choice::Take(offer),
            Err(row) => row,
        };
        let will_do = |it: &&Candidate| {
            it.id == id || (it.reach.contains(&missing) && lane.patience.waits_for(it.state))
        };
        match candidates.get(&key).and_then(|all| all.iter().find(will_do)) {
            Some(supplier) if supplier.id != id => Choice::WaitFor(supplier.id, supplier.state),
            _ => Choice::Read,
        }
    }

    fn plan_step(&mut self, id: LaneId, offer: Vec<Claim>, now: Duration) {
        let Some(trainer) = self.trainers.get_mut(&id.0) else { return };
        let lanes = &mut trainer.streams.by_worker;
        let is_free =
            |lane: &&mut StreamLane| !lane.has_step() && (!offer.is_empty() || lane.may_read());
        let Some(lane) = lanes.get_mut(&id.1).filter(is_free) else { return };
        lane.plan(id, offer, &mut self.store);
        if let Some(place) = lanes.values().filter_map(|lane| lane.place).min() {
            trainer.lag = Some(Lag { place, since: now });
        }
    }
}
