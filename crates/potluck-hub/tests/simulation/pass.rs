//! One pass of a model trainer: what it asks for, and the checks on what it gets.

use std::collections::BTreeMap;

use potluck_hub::protocol::{
    self, BatchId, Cause, Collation, Failures, Item, Key, Request, RequestKind,
};
use potluck_hub::seeds;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_bytes::ByteBuf;

use crate::host::{Host, Pid};
use crate::memory::{Content, Sample};
use crate::scenario::{Order, Scenario, Script};
use crate::worker::exception;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Need {
    None,
    /// The pass before was abandoned without it.
    Urgent,
    Ordinary,
}

#[derive(Debug)]
pub struct Ticket {
    position: usize,
    rows: usize,
    pub request: Request,
    /// What the present hub was told to put at some positions.
    pub substitutes: BTreeMap<u32, Item>,
}

#[derive(Debug)]
pub struct Pass {
    needs: Vec<Need>,
    urgent: usize,
    /// The sampler's order. Where the hub picks the samples, only its length matters.
    items: Vec<Item>,
    asked: usize,
    pub tickets: BTreeMap<BatchId, Ticket>,
}

fn index_of(item: &Item) -> u32 {
    match item.key {
        Key::Index(index) => index as u32,
        Key::Pickled(_) => unreachable!("the models use integer keys"),
    }
}

impl Pass {
    pub fn new(scenario: &Scenario, script: &Script, number: usize, last: Option<&Pass>) -> Self {
        let mut needs = vec![Need::None; scenario.dataset.len as usize];
        let mut keys = Vec::new();
        for index in (0..needs.len()).step_by(script.stride) {
            let is_overdue = last.is_some_and(|last| last.needs[index] != Need::None);
            needs[index] = if is_overdue { Need::Urgent } else { Need::Ordinary };
            keys.push(Key::Index(index as i64));
        }
        let seed = script.shuffle_seed << 32 | number as u64;
        keys.shuffle(&mut SmallRng::seed_from_u64(seed));
        let urgent = needs.iter().filter(|need| **need == Need::Urgent).count();
        let items = seeds::items(keys, seed, 0, false);
        Self { needs, urgent, items, asked: 0, tickets: BTreeMap::new() }
    }

    pub fn announcement(
        &self,
        scenario: &Scenario,
        script: &Script,
        collation: Collation,
    ) -> protocol::PassSettings {
        let bitmap = |stage: Need| {
            let mut bytes = vec![0; self.needs.len().div_ceil(8)];
            for (index, _) in self.needs.iter().enumerate().filter(|(_, need)| **need == stage) {
                bytes[script.rank(index) / 8] |= 1 << (script.rank(index) % 8);
            }
            ByteBuf::from(bytes)
        };
        let needs = match scenario.order {
            Order::Any => vec![bitmap(Need::Urgent), bitmap(Need::Ordinary)],
            Order::Fixed | Order::Latest | Order::Stream => Vec::new(),
        };
        protocol::PassSettings { needs, collation, ..Default::default() }
    }

    pub fn next_ticket(&mut self, batch_size: usize, host: &mut Host) -> Option<(Request, Ticket)> {
        let (position, rows) = (self.asked, batch_size.min(self.items.len() - self.asked));
        self.asked += rows;
        let kind = match host.scenario.order {
            _ if rows == 0 => return None,
            Order::Any => RequestKind::Any(rows as u32),
            Order::Fixed => RequestKind::Fixed(self.items[position..self.asked].to_vec()),
            Order::Latest => RequestKind::Latest(rows as u32),
            Order::Stream => unreachable!("a stream has a pass of its own kind"),
        };
        let request = Request { kind, collate_seed: host.rng.random(), lane: None };
        Some((request.clone(), Ticket { position, rows, request, substitutes: BTreeMap::new() }))
    }

    /// Strikes off the needs that a batch met, or was to meet.
    pub fn settle(&mut self, batch: BatchId, indices: &[u32]) {
        let ticket = &self.tickets[&batch];
        let picked =
            if matches!(ticket.request.kind, RequestKind::Any(_)) { ticket.rows } else { 0 };
        assert_eq!(indices.len(), picked, "a batch meets the wrong number of needs");
        for (position, index) in (ticket.position..).zip(indices) {
            let need = std::mem::replace(&mut self.needs[*index as usize], Need::None);
            assert_ne!(need, Need::None, "index {index} came twice, or is not of this pass");
            assert_eq!(need == Need::Urgent, position < self.urgent, "urgent needs go first");
        }
    }

    /// The index and, where the trainer chose it, the seed that belong at a position.
    fn expected(ticket: &Ticket, indices: &[u32], position: u32) -> (u32, Option<u64>) {
        let at = position as usize;
        match (ticket.substitutes.get(&position), &ticket.request.kind) {
            (Some(item), _) => (index_of(item), Some(item.seed)),
            (None, RequestKind::Fixed(items)) => (index_of(&items[at]), Some(items[at].seed)),
            (None, RequestKind::Any(_)) => (indices[at], None),
            (None, _) => (0, None),
        }
    }

    pub fn check_content(
        &self,
        batch: BatchId,
        indices: &[u32],
        content: &Content,
        (trainer, collation): (Pid, Collation),
    ) {
        let ticket = &self.tickets[&batch];
        let collated = (collation != Collation::Rows).then_some(ticket.request.collate_seed);
        assert_eq!(content.collated, collated.map(|seed| (trainer, seed)), "wrongly collated");
        assert_eq!(content.samples.len(), ticket.rows, "a batch has the wrong size");
        for (position, sample) in (0..).zip(&content.samples) {
            let (index, seed) = Self::expected(ticket, indices, position);
            assert_eq!(*sample, Sample { index, seed: seed.unwrap_or(sample.seed), ..*sample });
        }
    }

    /// Only what has raised, or has seen three workers die, may be reported as failed.
    pub fn check_failures(&self, batch: BatchId, failures: &Failures, pid: Pid, host: &Host) {
        let dataset = &host.scenario.dataset;
        match &failures.cause {
            Cause::Samples(failed) => {
                for (position, error) in failed {
                    let ticket = &self.tickets[&batch];
                    let (index, _) = Self::expected(ticket, &failures.indices, *position);
                    let deaths = host.deaths.iter().filter(|death| **death == Some(index)).count();
                    assert_eq!(*error, exception(index), "another sample's exception");
                    let is_bad = dataset.failing.contains(&index) || deaths >= 3;
                    assert!(is_bad || host.processes[pid].is_broken, "{index} is sound");
                }
            }
            Cause::Task(_) => assert!(dataset.flaky, "no task has raised"),
            Cause::Deadly => assert!(host.deaths.len() >= 3, "too few workers have died"),
            Cause::Differs(_) | Cause::FileChanged(_) => panic!("a batch has failed as a check"),
        }
    }

    pub fn assert_exact(&self, order: Order) {
        let is_met = self.needs.iter().all(|need| *need == Need::None);
        assert!(order != Order::Any || is_met, "a pass ended without some of its samples");
    }
}
