//! One pass of a model trainer over a finite stream. It asks as `_loader/sources/streams.py` does.

use std::collections::{BTreeMap, VecDeque};

use potluck_hub::OpenRequests;
use potluck_hub::protocol::{BatchId, Collation, Lane, Request, RequestKind, StreamBatch, ToHub};

use crate::host::Pid;
use crate::memory::Content;
use crate::scenario::{Dataset, Script};
use crate::stream::Stream;

#[derive(Debug)]
struct Asked {
    stream: Stream,
    next: StreamBatch,
    has_ended: bool,
}

#[derive(Debug)]
pub struct StreamPass {
    lanes: Vec<Asked>,
    unsent: VecDeque<(u32, StreamBatch)>,
    tickets: BTreeMap<BatchId, (u32, StreamBatch)>,
    pub is_abandoned: bool,
}

impl StreamPass {
    pub fn new(dataset: &Dataset, script: &Script, number: usize, last: Option<&Self>) -> Self {
        let (iteration, rows) = (number as u64, script.batch_size as u32);
        let lane = |worker| {
            // torch's persistent worker has read all that it was asked for, and no more.
            let earlier = last.filter(|_| script.keeps_workers()).map(|last| {
                let Asked { stream, next, .. } = &last.lanes[worker as usize];
                (stream.name, next.first.min(stream.len))
            });
            let stream = Stream::new(dataset, script, worker, iteration, earlier);
            Asked { stream, next: StreamBatch { iteration, first: 0, rows }, has_ended: false }
        };
        let lanes = (0..script.workers).map(lane).collect();
        let (unsent, tickets) = Default::default();
        let mut pass = Self { lanes, unsent, tickets, is_abandoned: false };
        (0..script.depth).flat_map(|_| 0..script.workers).for_each(|worker| pass.ask(worker));
        pass
    }

    fn ask(&mut self, worker: u32) {
        let next = &mut self.lanes[worker as usize].next;
        self.unsent.push_back((worker, *next));
        *next = next.following();
    }

    pub fn next_request(&mut self, requests: &mut OpenRequests) -> Option<ToHub> {
        let (worker, batch) = self.unsent.pop_front()?;
        let lane = Some(Lane { worker, start: Default::default() });
        let kind = RequestKind::SharedStream(batch);
        let (id, message) = requests.request(Request { kind, collate_seed: 0, lane });
        self.tickets.insert(id, (worker, batch));
        Some(message)
    }

    pub fn oldest(&self) -> Option<BatchId> {
        self.tickets.keys().next().copied()
    }

    pub fn check_content(&self, id: BatchId, content: &Content, trainer: Pid, script: &Script) {
        let (worker, batch) = self.tickets[&id];
        let mut samples = self.lanes[worker as usize].stream.samples(batch.first..batch.end());
        if script.drops_last && samples.len() < script.batch_size {
            samples.clear();
        }
        assert_eq!(content.samples, samples, "lane {worker} has the wrong rows in {batch:?}");
        let is_collated = script.collation != Collation::Rows && !samples.is_empty();
        assert_eq!(content.collated, is_collated.then_some((trainer, 0)), "wrongly collated");
    }

    /// A worker is asked again when its batch is delivered, until it has nothing more.
    pub fn settle(&mut self, id: BatchId, is_empty: bool) {
        let (worker, _) = self.tickets.remove(&id).expect("the batch is open");
        if is_empty {
            self.lanes[worker as usize].has_ended = true;
        } else if !self.is_abandoned {
            self.ask(worker);
        }
    }

    /// Has persistent workers bring their own streams to where torch's would be.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
        for (worker, lane) in (0..).zip(&self.lanes).filter(|(_, lane)| !lane.has_ended) {
            self.unsent.push_back((worker, StreamBatch { rows: 0, ..lane.next }));
        }
    }
}
