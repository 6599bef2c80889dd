//! A model trainer: a training loop and its receiver, around the real [`OpenRequests`] and
//! [`SharingState`].

use std::collections::BTreeMap;

use potluck_core::window::Cursor;
use potluck_hub::client::{Action, Change, SharingState};
use potluck_hub::protocol::{
    BatchId, Cause, Collation, Delivery, Failures, Item, Join, Key, Loan, Profile, ToHub, ToTrainer,
};
use potluck_hub::{OpenRequests, PeerId};
use rand::RngExt;
use rustc_hash::FxHashSet;

use crate::host::{Event, Host, Pid};
use crate::memory::Purpose;
use crate::pass::Pass;
use crate::scenario::{Micros, Order, SECOND, Script};
use crate::stream_pass::StreamPass;

/// What a trainer has been through.
#[derive(Debug, Default)]
pub struct Record {
    /// For each pass, the indices in the order in which the training loop got them.
    pub passes: Vec<Vec<u32>>,
    pub finished: Option<Micros>,
    /// When the audit sent it to another group. Only one feed is modelled, so it then ends.
    pub dismissed: Option<Micros>,
    /// When an error ended its pass over a stream, and with that the job.
    pub failed: Option<Micros>,
    /// How many rows it has had from the workers of others.
    pub taken: u64,
    /// When it received each row that another trainer's differing code had made.
    pub wrong_rows: Vec<Micros>,
    /// Each state that its sharing has come to, with the action that went with it.
    pub transitions: Vec<(SharingState, Action)>,
}

pub struct Trainer<'a> {
    pid: Pid,
    script: &'a Script,
    pub record: Record,
    pub peer: Option<PeerId>,
    state: SharingState,
    has_had_company: bool,
    is_welcome: bool,
    requests: OpenRequests,
    cursor: Option<(u64, Cursor)>,
    agreement: Option<u64>,
    workers: Vec<Pid>,
    pass: Option<Pass>,
    /// This takes the place of `pass` if the dataset is a finite stream.
    stream_pass: Option<StreamPass>,
    batches_taken: usize,
    arrived: BTreeMap<BatchId, Result<Vec<u32>, Failures>>,
    is_training: bool,
    /// The seed of every copy that it has received.
    seen: FxHashSet<u64>,
}

impl<'a> Trainer<'a> {
    pub fn new(pid: Pid, script: &'a Script) -> Self {
        Self {
            pid,
            script,
            record: Record::default(),
            peer: None,
            state: SharingState::default(),
            has_had_company: false,
            is_welcome: false,
            requests: OpenRequests::default(),
            cursor: None,
            agreement: None,
            workers: Vec::new(),
            pass: None,
            stream_pass: None,
            batches_taken: 0,
            arrived: BTreeMap::new(),
            is_training: false,
            seen: FxHashSet::default(),
        }
    }

    pub fn handle(&mut self, event: Event, host: &mut Host) {
        match event {
            Event::Start => self.start_workers(host),
            Event::HubLost(peer) if Some(peer) == self.peer => self.join(host),
            Event::ToTrainer(peer, message) if Some(peer) == self.peer => {
                self.hear(peer, message, host);
            }
            Event::Copied(peer, batch, delivery) if Some(peer) == self.peer => {
                self.copy(peer, batch, delivery, host);
            }
            Event::WorkerDied(pid) if self.stream_pass.is_some() && self.workers.contains(&pid) => {
                return self.fail(host);
            }
            Event::WorkerDied(pid) => {
                if let Some(number) = self.workers.iter().position(|worker| *worker == pid) {
                    self.workers[number] = host.spawn_worker(self.pid, number);
                    self.lend(number, host);
                }
            }
            Event::Trained => self.is_training = false,
            Event::Noticed(change) if self.pass.is_some() => self.note(change, host),
            Event::ReadHere if self.is_resting() => _ = self.next_pass(host),
            _ => {}
        }
        while !self.is_training
            && matches!(self.state, SharingState::Sharing(_) | SharingState::Isolated(_))
            && !self.script.passes.is_empty()
            && self.iterate(host)
        {}
    }

    fn fail(&mut self, host: &mut Host) {
        self.record.failed = Some(host.now);
        host.kill(self.pid);
    }

    fn is_resting(&self) -> bool {
        matches!(self.state, SharingState::Resting(_))
    }

    /// Moves its sharing on, and carries out the action as the Python loader does.
    fn note(&mut self, change: Change, host: &mut Host) {
        let (before, (state, action)) = (self.state, self.state.after(&change));
        self.state = state;
        self.record.transitions.push((state, action));
        match action {
            Action::Continue => {}
            Action::Leave => self.leave(host),
            Action::Rest => self.rest(host),
            Action::Rejoin if state.group() != before.group() => {
                self.record.dismissed = Some(host.now);
                host.kill(self.pid);
            }
            // A trainer that reads in its own process has no request to repeat.
            Action::Rejoin if matches!(before, SharingState::Resting(_)) => {
                self.leave(host);
                self.next_pass(host);
            }
            Action::Rejoin => {
                self.leave(host);
                self.start_workers(host);
                self.ask_again(host);
            }
            Action::AskAgain if self.pass.is_some() && !self.is_resting() => self.ask_again(host),
            Action::AskAgain => {}
            Action::ReadHere => {
                self.rest(host);
                host.post(SECOND, self.pid, Event::ReadHere);
            }
        }
    }

    fn start_workers(&mut self, host: &mut Host) {
        if !self.is_resting() {
            self.join(host);
        }
        self.requests.is_resting = false;
        for number in 0..self.script.workers.max(1) as usize {
            self.workers.push(host.spawn_worker(self.pid, number));
            self.lend(number, host);
        }
        self.note(Change::WorkersStarted, host);
    }

    fn rest(&mut self, host: &mut Host) {
        let message = self.requests.rest();
        self.send(message, host);
        self.workers.drain(..).for_each(|worker| host.kill(worker));
    }

    fn leave(&mut self, host: &mut Host) {
        self.workers.drain(..).for_each(|worker| host.kill(worker));
        self.peer.take().inspect(|peer| host.close(*peer));
    }

    fn join(&mut self, host: &mut Host) {
        self.peer.inspect(|old| host.close(*old));
        let peer = host.connect(self.pid);
        (self.peer, self.is_welcome) = (Some(peer), false);
        let (window_bytes, pid) = (host.scenario.window_bytes, self.pid as u32);
        let (scenario, script) = (host.scenario, self.script);
        let own = (0..scenario.dataset.len).step_by(script.stride);
        let profile = Profile {
            samples: scenario.dataset.len,
            map: script.is_mapped.then(|| own.clone().collect()),
            seeds_together: scenario.dataset.batched,
            is_audited: scenario.is_audited,
            is_shuffled: scenario.order == Order::Any,
            reads_finite_stream: scenario.order == Order::Stream,
            audit_keys: own.map(i64::from).collect(),
            audit_limit: Some(scenario.dataset.len.into()),
            agreement: self.agreement,
            window_limit: scenario.grown_bytes,
            lets_window_grow: scenario.grown_bytes.is_some(),
            ..Profile::default()
        };
        let (job, cursor) = (pid.into(), self.cursor);
        let join = Join { window_bytes, pid, job, cursor, profile, ..Join::default() };
        host.send(peer, ToHub::Join(join));
    }

    /// What is not sent between two hubs is replayed from the ledger.
    fn send(&self, message: ToHub, host: &mut Host) {
        if let Some(peer) = self.peer.filter(|_| self.is_welcome) {
            host.send(peer, message);
        }
    }

    fn lend(&self, number: usize, host: &mut Host) {
        let (pid, standby) = (self.workers[number] as u32, self.script.workers == 0);
        if let Some(peer) = self.peer.filter(|_| self.is_welcome)
            && !host.processes[pid as Pid].is_dead
        {
            host.lend(peer, Loan { number: number as u32, pid, standby, host: 0 });
        }
    }

    fn hear(&mut self, peer: PeerId, message: ToTrainer, host: &mut Host) {
        match message {
            ToTrainer::Welcome(welcome) => {
                self.is_welcome = true;
                let known = self.cursor.filter(|(hub, _)| *hub == welcome.hub_id);
                self.cursor = known.or(Some((welcome.hub_id, 0)));
                self.arrived.retain(|_, arrival| arrival.is_ok());
                let tickets = self.pass.iter_mut().flat_map(|pass| pass.tickets.values_mut());
                tickets.for_each(|ticket| ticket.substitutes.clear());
                self.requests.replay().for_each(|message| self.send(message, host));
                (0..self.workers.len()).for_each(|number| self.lend(number, host));
                if welcome.has_company {
                    self.hear(peer, ToTrainer::Company, host);
                }
            }
            ToTrainer::Company => {
                self.has_had_company = true;
                self.note(Change::CompanyArrived, host);
            }
            ToTrainer::Batch(batch, delivery) => {
                let delay = host.latency();
                host.post(delay, self.pid, Event::Copied(peer, batch, delivery));
            }
            ToTrainer::Failed(batch, failures) if self.requests.is_open(batch) => {
                let pid = self.pid;
                let named =
                    Failures { indices: self.indices(&failures.indices), ..failures.clone() };
                match &self.pass {
                    Some(pass) => pass.check_failures(batch, &named, pid, host),
                    None => assert!(host.processes[pid].is_broken, "its stream is sound"),
                }
                self.arrived.insert(batch, Err(failures));
            }
            ToTrainer::Agreed(agreement) => self.agreement = Some(agreement),
            ToTrainer::Mismatch(mismatch) => {
                self.agreement = None;
                self.note(Change::Mismatch { mismatch, entropy: self.pid as u64 }, host);
            }
            _ => {}
        }
    }

    /// Tells the hub of the pass, or of what is left of it.
    fn begin(&mut self, host: &mut Host) {
        // An audited feed is a shared one, in which only a trainer without company fuses its tasks.
        let (scenario, script) = (host.scenario, self.script);
        let collation = match script.collation {
            Collation::Fused if scenario.is_audited && self.has_had_company => Collation::Separate,
            collation => collation,
        };
        if collation == Collation::Fused && scenario.is_audited {
            self.note(Change::BeganFused, host);
        }
        let announcement = self.pass().announcement(scenario, script, collation);
        let message = self.requests.begin(announcement);
        self.send(message, host);
    }

    /// Gives up the batches that are under way, and begins the rest of the pass again.
    fn ask_again(&mut self, host: &mut Host) {
        self.begin(host);
        self.arrived.retain(|_, arrival| arrival.is_ok());
        for (mut batch, mut ticket) in std::mem::take(&mut self.pass().tickets) {
            if !self.arrived.contains_key(&batch) {
                let (again, message) = self.requests.request(ticket.request.clone());
                self.send(message, host);
                ticket.substitutes.clear();
                batch = again;
            }
            self.pass().tickets.insert(batch, ticket);
        }
    }

    fn indices(&self, ranks: &[u32]) -> Vec<u32> {
        ranks.iter().map(|rank| self.script.index(*rank)).collect()
    }

    fn pass(&mut self) -> &mut Pass {
        self.pass.as_mut().expect("a pass has begun")
    }

    fn copy(&mut self, peer: PeerId, batch: BatchId, delivery: Delivery, host: &mut Host) {
        let content = host.memory(peer).gather(&delivery.parts);
        host.memory(peer).let_go(peer, Purpose::Batch(batch));
        self.send(ToHub::Release(batch), host);
        self.cursor = self.cursor.map(|(hub, known)| (hub, known.max(delivery.cursor)));
        if self.requests.settle(batch, &delivery.indices) {
            let reader = (self.pid, self.script.collation);
            let mut indices = self.indices(&delivery.indices);
            if let Some(pass) = &self.stream_pass {
                pass.check_content(batch, &content, self.pid, self.script);
                indices.extend(content.samples.iter().map(|sample| sample.index));
            } else {
                self.pass().check_content(batch, &indices, &content, reader);
                self.pass().settle(batch, &indices);
            }
            self.record.taken += delivery.counts.foreign;
            for sample in &content.samples {
                assert!(self.seen.insert(sample.seed), "{sample:?} came twice");
                if ![0, self.pid].contains(&sample.quirk) {
                    self.record.wrong_rows.push(host.now);
                }
            }
            self.arrived.insert(batch, Ok(indices));
        }
    }

    /// One turn of the training loop. Returns false if it must wait, or has ended.
    fn iterate(&mut self, host: &mut Host) -> bool {
        let (script, number) = (self.script, self.record.passes.len());
        if self.stream_pass.is_some() {
            return self.iterate_stream(host);
        }
        if number == 0 || script.passes[number - 1] == Some(self.batches_taken) {
            return self.next_pass(host);
        }
        while self.pass().tickets.len() < script.depth
            && let Some((request, ticket)) = self.pass().next_ticket(script.batch_size, host)
        {
            let (batch, message) = self.requests.request(request);
            self.pass().tickets.insert(batch, ticket);
            self.send(message, host);
        }
        let Some(&first) = self.pass().tickets.keys().next() else {
            self.pass().assert_exact(host.scenario.order);
            return self.next_pass(host);
        };
        let arrival = match script.in_order {
            true => self.arrived.remove_entry(&first),
            false => self.arrived.pop_first(),
        };
        let Some((batch, arrival)) = arrival else { return false };
        match arrival {
            Ok(indices) => {
                self.pass().tickets.remove(&batch);
                self.train(indices, host);
            }
            Err(failures) => self.answer(batch, failures, host),
        }
        true
    }

    fn iterate_stream(&mut self, host: &mut Host) -> bool {
        // The real loader asks for more only when the loop comes back for its next batch.
        self.ask_lanes(host);
        let Some(pass) = &mut self.stream_pass else { return false };
        let limit = self.script.passes[self.record.passes.len() - 1];
        if limit == Some(self.batches_taken) && !pass.is_abandoned {
            if !self.script.keeps_workers() {
                return self.next_pass(host);
            }
            pass.abandon();
        } else {
            let Some(batch) = pass.oldest() else { return self.next_pass(host) };
            let Some(arrival) = self.arrived.remove(&batch) else { return false };
            let Ok(indices) = arrival else {
                self.fail(host);
                return false;
            };
            pass.settle(batch, indices.is_empty());
            if !indices.is_empty() && !pass.is_abandoned {
                self.train(indices, host);
            }
        }
        true
    }

    fn ask_lanes(&mut self, host: &mut Host) {
        while let Some(pass) = &mut self.stream_pass
            && let Some(message) = pass.next_request(&mut self.requests)
        {
            self.send(message, host);
        }
    }

    fn train(&mut self, indices: Vec<u32>, host: &mut Host) {
        self.record.passes.last_mut().expect("a pass has begun").extend(indices);
        self.batches_taken += 1;
        self.is_training = true;
        let step = match *self.script {
            Script { step, jitter: 0, .. } => step,
            Script { step, jitter, .. } => host.rng.random_range(step - jitter..=step + jitter),
        };
        host.post(step, self.pid, Event::Trained);
    }

    fn answer(&mut self, batch: BatchId, failures: Failures, host: &mut Host) {
        match failures.cause {
            // The hub that reported it is gone, and the next one will try again.
            _ if !self.is_welcome => {}
            Cause::Samples(failed) if self.script.substitutes && failures.round < 3 => {
                let len = i64::from(host.scenario.dataset.len);
                let rng = &mut host.rng;
                let mut draw =
                    || Item { key: Key::Index(rng.random_range(0..len)), seed: rng.random() };
                let substitutes: Vec<_> = failed.iter().map(|(at, _)| (*at, draw())).collect();
                let ticket = self.pass().tickets.get_mut(&batch).expect("the batch is open");
                ticket.substitutes.extend(substitutes.clone());
                self.send(ToHub::Substitute(batch, substitutes), host);
            }
            _ => {
                assert!(self.requests.settle(batch, &failures.indices));
                let indices = self.indices(&failures.indices);
                self.pass().settle(batch, &indices);
                self.pass().tickets.remove(&batch);
                self.send(ToHub::Release(batch), host);
            }
        }
    }

    fn next_pass(&mut self, host: &mut Host) -> bool {
        let (script, number) = (self.script, self.record.passes.len());
        if number == script.passes.len() {
            self.record.finished = Some(host.now);
            self.note(Change::Closed, host);
            host.kill(self.pid);
            return false;
        }
        if number > 0 && script.rebuilds {
            self.note(Change::Closed, host);
            self.requests = OpenRequests::default();
        } else if number > 0 && script.rests {
            self.note(Change::PassEnded, host);
        }
        if self.workers.is_empty() {
            self.start_workers(host);
        }
        self.arrived.clear();
        self.record.passes.push(Vec::new());
        self.batches_taken = 0;
        if host.scenario.order == Order::Stream {
            let (dataset, last) = (&host.scenario.dataset, self.stream_pass.as_ref());
            self.stream_pass = Some(StreamPass::new(dataset, script, number, last));
            let message = self.requests.begin(Default::default());
            self.send(message, host);
        } else {
            self.pass = Some(Pass::new(host.scenario, script, number, self.pass.as_ref()));
            self.begin(host);
        }
        true
    }
}
