//! Decides for each lane of a shared stream whether it takes rows, reads its own, or waits.
//!
//! A stream has no row that another worker could make, but a whole lane repeats. So each trainer's
//! worker keeps its own stream, and reads it only when it must. Of the lanes with one name, the one
//! whose stream is furthest *supplies*: it reads each batch and leaves the rows in the window. The
//! others take those rows, and their own streams stay behind. When no supplier will do, a worker
//! *catches up*: it brings its own stream to where its trainer is.
//!
//! A worker's stream only does what it would do under torch, so taking over needs no agreement,
//! and two suppliers of one lane only waste time.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::block::Claim;
use super::lag::Lag;
use super::state::Feed;
use super::stream_lane::StreamLane;
use super::stream_patience::{LaneId, Supplier, SupplierState};
use super::stream_placing::LaneKey;
use super::trainer::Trainer;

/// A lane that other lanes could wait for.
#[derive(Debug)]
struct Candidate {
    supplier: Supplier,
    /// The rows that it would supply first, if it went on.
    reach: Range<u64>,
    /// The greatest supplies. All lanes must agree on that, so no two are equal.
    merit: (u64, bool, SupplierState, Reverse<LaneId>),
}

/// For each key, the candidates from the greatest merit down.
type Candidates = FxHashMap<LaneKey, Vec<Candidate>>;

enum Choice {
    Take(Vec<Claim>),
    /// The window lacks the batch. The lane reads its own stream unless it waits for a supplier.
    /// See [`super::stream_patience::Patience`] for the fields.
    Miss {
        awaited: Option<Supplier>,
        refused: Option<Supplier>,
    },
}

impl Feed {
    pub(super) fn advance_streams(&mut self, now: Duration) {
        // A longer gap means that the hub was asleep or stopped, which is no supplier's fault.
        let since = std::mem::replace(&mut self.streams_advanced, now);
        let elapsed = now.saturating_sub(since).min(2 * Self::TICK);
        if self.lanes().next().is_none() {
            return self.store.set_aside(0);
        }
        self.bring_lanes_up_to_date(elapsed, now);
        let bytes_ahead = self.lanes().map(|(.., lane)| lane.bytes_ahead()).sum();
        self.store.set_aside(bytes_ahead);

        let candidates = self.candidates(bytes_ahead);
        let choose = |(id, trainer, lane)| self.choose(id, trainer, lane, &candidates);
        let choices: Vec<_> = self.lanes().map(choose).collect();
        for (id, offer) in self.note_choices(choices, now) {
            self.plan_step(id, offer, now);
        }
    }

    pub(super) fn is_any_lane_waiting(&self) -> bool {
        self.lanes().any(|(.., lane)| lane.patience.awaited.is_some())
    }

    fn lanes(&self) -> impl Iterator<Item = (LaneId, &Trainer, &StreamLane)> {
        self.trainers.iter().flat_map(|(id, trainer)| {
            let lanes = trainer.streams.by_worker.iter();
            lanes.map(move |(worker, lane)| ((*id, *worker), trainer, lane))
        })
    }

    fn candidates(&self, bytes_ahead: u64) -> Candidates {
        let (mut candidates, window_bytes) = (Candidates::default(), self.store.usual_bytes);
        let can_work = self.pool.can_work();
        for (trainer, Trainer { streams, .. }) in &self.trainers {
            let is_held_up = streams.is_loop_waiting();
            // What is made ahead cannot be evicted. One trainer gets only a part of the room for
            // it, since it may be stopped.
            let room = window_bytes / 4 / streams.by_worker.len().max(1) as u64;
            for (worker, lane) in &streams.by_worker {
                let id = (*trainer, *worker);
                let Some(key) = lane.key(streams.file_changes).filter(|_| can_work(id)) else {
                    continue;
                };
                let has_room = bytes_ahead < window_bytes / 2 && lane.bytes_ahead() < room;
                let may_go_on = lane.is_asked() || (lane.status.may_run_ahead && has_room);
                let state = match lane.has_step() || (may_go_on && lane.may_read()) {
                    true => SupplierState::Working,
                    false if is_held_up => SupplierState::HeldUp,
                    false => SupplierState::Idle,
                };
                let (position, next) = (lane.status.position, lane.next());
                let first = position.max(next.first);
                // A batch that is being read counts already. Otherwise lanes with different batch
                // sizes would keep overtaking each other, and both would read every row.
                let is_at_batch = lane.is_reading() && position == next.first;
                let furthest = if is_at_batch { next.end() } else { position };
                candidates.entry(key).or_default().push(Candidate {
                    supplier: Supplier { id, state, batch_rows: next.rows },
                    reach: first..first.saturating_add(next.rows.into()),
                    merit: (furthest, lane.is_reading(), state, Reverse(id)),
                });
            }
        }
        candidates.values_mut().for_each(|all| all.sort_unstable_by_key(|it| Reverse(it.merit)));
        candidates
    }

    /// `None` if the lane has nothing to decide now.
    fn choose(
        &self,
        id: LaneId,
        trainer: &Trainer,
        lane: &StreamLane,
        candidates: &Candidates,
    ) -> Option<Choice> {
        let must_finish_batch = lane.is_within_batch() && lane.status.name.is_some();
        if lane.has_step() || !(lane.is_asked() || must_finish_batch) {
            return None;
        }
        let may_take = lane.status.may_take && !lane.is_within_batch() && lane.next().rows > 0;
        let Some(key) = lane.key(trainer.streams.file_changes).filter(|_| may_take) else {
            return Some(Choice::Miss { awaited: None, refused: None });
        };
        if !trainer.file_checks.pending.is_empty() {
            return None;
        }
        let missing = match self.store.streams.find(key, lane.next()) {
            Ok(offer) => return Some(Choice::Take(offer)),
            Err(row) => row,
        };
        // A lane waits only for those of greater merit, so no two wait for each other.
        let better =
            candidates.get(&key).into_iter().flatten().take_while(|it| it.supplier.id != id);
        let mut suppliers = better.filter(|it| it.reach.contains(&missing)).map(|it| it.supplier);
        let refused = suppliers.clone().next().filter(|best| !lane.patience.waits_for(*best));
        Some(Choice::Miss { awaited: suppliers.find(|it| lane.patience.waits_for(*it)), refused })
    }

    /// Takes a choice for each of [`lanes`](Self::lanes), and returns the steps to plan.
    fn note_choices(
        &mut self,
        choices: Vec<Option<Choice>>,
        now: Duration,
    ) -> Vec<(LaneId, Vec<Claim>)> {
        let (mut choices, mut steps, mut suppliers) = (choices.into_iter(), Vec::new(), Vec::new());
        for (id, Trainer { streams, .. }) in &mut self.trainers {
            for ((worker, lane), choice) in streams.by_worker.iter_mut().zip(&mut choices) {
                let (id, patience) = ((*id, *worker), &mut lane.patience);
                patience.awaited = None;
                match choice {
                    Some(Choice::Take(offer)) => {
                        patience.refused = None;
                        steps.push((id, offer));
                    }
                    Some(Choice::Miss { awaited: None, refused }) => {
                        patience.refused = refused;
                        steps.push((id, Vec::new()));
                    }
                    Some(Choice::Miss { awaited: Some(awaited), refused }) => {
                        (patience.awaited, patience.refused) = (Some(awaited), refused);
                        streams.last_detour = Some(now);
                        if awaited.state == SupplierState::Working {
                            suppliers.push(awaited.id);
                        }
                    }
                    None => {}
                }
            }
        }
        // These run ahead of their own trainers, unless they are at work already.
        suppliers.sort_unstable();
        suppliers.dedup();
        steps.extend(suppliers.into_iter().map(|id| (id, Vec::new())));
        steps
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
