//! All that a feed knows. The modules that act on it each add their methods.

use std::collections::BTreeMap;
use std::time::Duration;

use potluck_core::window::Cursor;
use potluck_shm::Allocator;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::admission::Budget;
use super::costs::Costs;
use super::counters::Counters;
use super::members::Union;
use super::pass_seeds::PassSeeds;
use super::peer::{Outgoing, PeerId};
use super::store::Store;
use super::stream_names::SeenNames;
use super::trainer::Trainer;
use super::workers::WorkerPool;
use crate::protocol::{Agreement, Join, RowCounts, ToTrainer};

#[derive(Debug)]
pub struct Feed {
    pub(super) id: u64,
    /// The first trainer's settings, which hold for the whole feed.
    pub(super) founder: Option<Join>,
    pub(super) trainers: BTreeMap<PeerId, Trainer>,
    /// Trainers that were dropped but may still be reading.
    pub(super) expelled: BTreeMap<PeerId, Trainer>,
    pub(super) pool: WorkerPool,
    pub(super) store: Store,
    pub(super) memory: Allocator,
    pub(super) costs: Costs,
    pub(super) rng: SmallRng,
    pub(super) pass_seeds: PassSeeds,
    /// All the indices that any trainer reads, once they do not all read the same range.
    pub(super) union: Option<Union>,
    /// The window's blocks before this place were drawn from a smaller union.
    pub(super) union_since: Cursor,
    /// That of the admitted trainers, whose rows are in the window.
    pub(super) agreement: Option<Agreement>,
    pub(super) budget: Budget,
    /// Set when the audit has to look again before the next message.
    pub(super) has_more_to_do: bool,
    pub(super) last_tick: Duration,
    /// When the lanes of shared streams were last looked at.
    pub(super) streams_advanced: Duration,
    pub(super) seen_names: SeenNames,
    /// How often a file that a finite stream had read was found changed.
    pub(super) file_changes: u32,
    pub(super) prepared: u64,
    pub(super) streamed: u64,
    pub(super) counts: RowCounts,
    pub(super) counters: Counters,
    pub(super) outbox: Vec<(PeerId, Outgoing)>,
}

impl Feed {
    /// How often to call [`tick`](Self::tick) while [`is_busy`](Self::is_busy).
    pub const TICK: Duration = Duration::from_millis(100);

    pub fn new(entropy: u64, memory: Allocator) -> Self {
        let mut rng = SmallRng::seed_from_u64(entropy);
        Self {
            id: rng.random(),
            founder: None,
            trainers: BTreeMap::new(),
            expelled: BTreeMap::new(),
            pool: WorkerPool::default(),
            store: Store::new(0),
            memory,
            costs: Costs::default(),
            rng,
            pass_seeds: PassSeeds::default(),
            union: None,
            union_since: 0,
            agreement: None,
            budget: Budget::default(),
            has_more_to_do: false,
            last_tick: Duration::ZERO,
            streams_advanced: Duration::ZERO,
            seen_names: SeenNames::default(),
            file_changes: 0,
            prepared: 0,
            streamed: 0,
            counts: RowCounts::default(),
            counters: Counters::default(),
            outbox: Vec::new(),
        }
    }

    pub(super) fn tell(&mut self, peer: PeerId, message: ToTrainer) {
        self.outbox.push((peer, Outgoing::Trainer(message)));
    }

    pub fn is_worker(&self, peer: PeerId) -> bool {
        self.pool.workers.contains_key(&peer)
    }

    pub fn has_trainers(&self) -> bool {
        !self.trainers.is_empty()
    }

    /// How long the arena must be before the outgoing messages are sent.
    pub fn extent(&self) -> u64 {
        self.memory.extent()
    }

    pub fn outgoing(&mut self) -> Vec<(PeerId, Outgoing)> {
        std::mem::take(&mut self.outbox)
    }
}
