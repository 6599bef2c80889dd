//! The machine: a clock, processes that can be stopped and killed, and ordered connections.

use std::collections::BTreeMap;

use potluck_hub::PeerId;
use potluck_hub::client::Change;
use potluck_hub::protocol::{BatchId, Delivery, Loan, ToHub, ToTrainer, ToWorker};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::memory::Memory;
use crate::scenario::{Fault, MILLISECOND, Micros, Scenario};

pub type Pid = usize;
/// Every hub in turn has this id. Trainers follow, in the order of the scenario.
pub const HUB: Pid = 0;
/// The sender of signals, which nothing stops.
pub const KERNEL: Pid = usize::MAX;

#[derive(Debug)]
pub enum Event {
    Fault(Fault),
    Continue(Pid),
    Kill(Pid),

    Tick,
    ToHub(PeerId, ToHub),
    Lend(PeerId, PeerId, Loan),
    Closed(PeerId),

    Start,
    ToTrainer(PeerId, ToTrainer),
    Copied(PeerId, BatchId, Delivery),
    Trained,
    HubLost(PeerId),
    WorkerDied(Pid),
    Noticed(Change),
    /// It has read the rest of its pass in its own process.
    ReadHere,

    Introduced(PeerId),
    ToWorker(PeerId, ToWorker),
    Worked,
}

#[derive(Debug, Default)]
pub struct Process {
    /// For a worker, its trainer.
    pub owner: Option<Pid>,
    pub is_dead: bool,
    /// For a trainer, whether its workers fail on every sample.
    pub is_broken: bool,
    pub stops: u32,
    /// What came while it was stopped.
    pub backlog: Vec<Event>,
    /// The sample that it is preparing.
    pub in_hand: Option<u32>,
    /// For a worker, its number among its trainer's.
    pub number: u32,
    /// Whether it is at a step of a stream, and so competes for a CPU.
    pub is_stepping: bool,
}

#[derive(Debug)]
pub struct Connection {
    pub pid: Pid,
    /// Which hub it leads to, counting restarts.
    pub hub: usize,
    pub is_open: bool,
    /// When the hub learns of it, and when the last message arrives each way.
    known: Micros,
    up: Micros,
    down: Micros,
}

pub struct Host<'a> {
    pub scenario: &'a Scenario,
    pub now: Micros,
    pub rng: SmallRng,
    pub processes: Vec<Process>,
    pub connections: Vec<Connection>,
    /// One for each hub so far: a dead hub's memory lives on for those that map it.
    pub memories: Vec<Memory>,
    /// The sample in hand, if any, at each death of a worker.
    pub deaths: Vec<Option<u32>>,
    /// Samples prepared, as the workers count them.
    pub prepared: u64,
    /// Samples made again for the audit.
    pub checked: u64,
    /// The samples of streams that were only read past. They count as prepared too.
    pub caught_up: u64,
    agenda: BTreeMap<(Micros, u64), (Pid, Box<Event>)>,
    posted: u64,
}

impl<'a> Host<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            now: 0,
            rng: SmallRng::seed_from_u64(scenario.seed),
            processes: (0..=scenario.trainers.len()).map(|_| Process::default()).collect(),
            connections: Vec::new(),
            memories: Vec::new(),
            deaths: Vec::new(),
            prepared: 0,
            checked: 0,
            caught_up: 0,
            agenda: BTreeMap::new(),
            posted: 0,
        }
    }

    pub fn post(&mut self, delay: Micros, pid: Pid, event: Event) {
        self.posted += 1;
        self.agenda.insert((self.now + delay, self.posted), (pid, Box::new(event)));
    }

    pub fn next_event(&mut self) -> (Pid, Event) {
        let ((time, _), (pid, event)) = self.agenda.pop_first().expect("the hub always ticks");
        self.now = time;
        (pid, *event)
    }

    pub fn latency(&mut self) -> Micros {
        self.rng.random_range(0..=self.scenario.latency)
    }

    /// How long a step of a stream takes. Crowded CPUs are shared out unevenly.
    pub fn time_for(&mut self, cost: Micros) -> Micros {
        let runs = |it: &&Process| it.is_stepping && !it.is_dead && it.stops == 0;
        let running = self.processes.iter().filter(runs).count() as u64;
        let queued = (cost * running / u64::from(self.scenario.cpus)).saturating_sub(cost);
        cost + self.rng.random_range(0..=2 * queued)
    }

    pub fn spawn_worker(&mut self, trainer: Pid, number: usize) -> Pid {
        let number = number as u32;
        self.processes.push(Process { owner: Some(trainer), number, ..Process::default() });
        self.processes.len() - 1
    }

    pub fn workers_of(&self, trainer: Pid) -> Vec<Pid> {
        let serves = |p: &Process| !p.is_dead && p.owner == Some(trainer);
        (0..self.processes.len()).filter(|pid| serves(&self.processes[*pid])).collect()
    }

    pub fn connection(&mut self, peer: PeerId) -> &mut Connection {
        &mut self.connections[peer as usize]
    }

    pub fn memory(&mut self, peer: PeerId) -> &mut Memory {
        &mut self.memories[self.connections[peer as usize].hub]
    }

    pub fn connect(&mut self, pid: Pid) -> PeerId {
        let hub = self.memories.len() - 1;
        self.connections.push(Connection { pid, hub, is_open: true, known: 0, up: 0, down: 0 });
        self.connections.len() as PeerId - 1
    }

    /// Connects a worker to its trainer's hub, which hears the worker only after the loan.
    pub fn lend(&mut self, trainer: PeerId, loan: Loan) {
        let worker = self.connect(loan.pid as Pid);
        self.send_up(trainer, Event::Lend(trainer, worker, loan));
        let &mut Connection { hub, up, .. } = self.connection(trainer);
        let connection = self.connection(worker);
        (connection.hub, connection.known, connection.up) = (hub, up, up);
        let delay = self.latency();
        self.post(delay, loan.pid as Pid, Event::Introduced(worker));
    }

    pub fn send(&mut self, peer: PeerId, message: ToHub) {
        self.send_up(peer, Event::ToHub(peer, message));
    }

    fn send_up(&mut self, peer: PeerId, event: Event) {
        let arrival = (self.now + self.latency()).max(self.connection(peer).up);
        let connection = self.connection(peer);
        connection.up = arrival;
        if matches!(event, Event::ToHub(_, ToHub::Join(_))) {
            connection.known = arrival;
        }
        self.post(arrival - self.now, HUB, event);
    }

    pub fn send_down(&mut self, peer: PeerId, event: Event) {
        let arrival = (self.now + self.latency()).max(self.connection(peer).down);
        let connection = self.connection(peer);
        connection.down = arrival;
        let pid = connection.pid;
        self.post(arrival - self.now, pid, event);
    }

    /// The news may overtake the peer's last messages, as a pidfd's does.
    pub fn close(&mut self, peer: PeerId) {
        if std::mem::take(&mut self.connection(peer).is_open) {
            self.memory(peer).let_go_of_all(peer);
            let arrival = (self.now + self.latency()).max(self.connection(peer).known);
            self.post(arrival - self.now, HUB, Event::Closed(peer));
        }
    }

    pub fn kill(&mut self, pid: Pid) {
        if std::mem::replace(&mut self.processes[pid].is_dead, true) {
            return;
        }
        for peer in 0..self.connections.len() as PeerId {
            if self.connection(peer).pid == pid {
                self.close(peer);
            }
        }
        if let Some(trainer) = self.processes[pid].owner {
            self.deaths.push(self.processes[pid].in_hand);
            self.post(MILLISECOND, trainer, Event::WorkerDied(pid));
        }
        // Orphans go on writing for a moment.
        for worker in self.workers_of(pid) {
            let delay = self.rng.random_range(0..20 * MILLISECOND);
            self.post(delay, KERNEL, Event::Kill(worker));
        }
    }
}
