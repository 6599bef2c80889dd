//! Runs a scenario: hands each event to its process, and brings about the faults.

use potluck_hub::client::Change;
use potluck_hub::protocol::ToTrainer;

use crate::host::{Event, HUB, Host, KERNEL, Pid};
use crate::hub::Hub;
use crate::scenario::{Fault, Micros, SECOND, Scenario};
use crate::trainer::{Record, Trainer};
use crate::worker::Worker;

/// While a trainer runs, some batch must arrive or fail within this time.
const PATIENCE: Micros = 120 * SECOND;

#[derive(Debug)]
pub struct Report {
    pub trainers: Vec<Record>,
    pub prepared: u64,
    pub checked: u64,
    pub caught_up: u64,
    /// The most shared memory in use at any tick of the hub.
    pub peak_bytes: u64,
    /// What was in use at the last tick before the last trainer finished.
    pub last_bytes: u64,
}

struct World<'a> {
    host: Host<'a>,
    hub: Hub,
    trainers: Vec<Trainer<'a>>,
    workers: Vec<Worker<'a>>,
    /// Processes that stay stopped until the others are done, who thus cannot wait for them.
    frozen: Vec<Pid>,
    last_batch: Micros,
    peak_bytes: u64,
    last_bytes: u64,
}

pub fn run(scenario: &Scenario) -> Report {
    let mut host = Host::new(scenario);
    let hub = Hub::start(&mut host);
    host.post(0, HUB, Event::Tick);
    let mut trainers = Vec::new();
    for (pid, script) in (1..).zip(&scenario.trainers) {
        host.post(script.start, pid, Event::Start);
        trainers.push(Trainer::new(pid, script));
    }
    for (time, fault) in &scenario.faults {
        host.post(*time, KERNEL, Event::Fault(*fault));
    }
    let (workers, frozen) = (Vec::new(), Vec::new());
    let mut world =
        World { host, hub, trainers, workers, frozen, last_batch: 0, peak_bytes: 0, last_bytes: 0 };

    while world.has_runners() || !world.frozen.is_empty() {
        if !world.has_runners() {
            std::mem::take(&mut world.frozen).into_iter().for_each(|pid| world.resume(pid));
        }
        world.advance();
        assert!(
            world.host.now < world.last_batch + PATIENCE,
            "no progress: {:?}",
            world.hub.feed.status()
        );
    }
    world.wind_down()
}

impl World<'_> {
    fn has_runners(&self) -> bool {
        (1..).zip(&self.host.scenario.trainers).any(|(pid, script)| {
            !script.passes.is_empty()
                && !self.host.processes[pid].is_dead
                && !self.frozen.contains(&pid)
        })
    }

    fn advance(&mut self) {
        match self.host.next_event() {
            (_, Event::Fault(fault)) => self.inflict(fault),
            (_, Event::Continue(pid)) => self.resume(pid),
            (_, Event::Kill(pid)) => self.host.kill(pid),
            (pid, event) => self.dispatch(pid, event),
        }
    }

    fn dispatch(&mut self, pid: Pid, event: Event) {
        let process = &mut self.host.processes[pid];
        if process.is_dead {
            return;
        }
        if process.stops > 0 {
            return process.backlog.push(event);
        }
        match event {
            Event::Start | Event::Trained | Event::ToTrainer(_, ToTrainer::Failed(..)) => {
                self.last_batch = self.host.now
            }
            Event::Tick => {
                let bytes = self.hub.feed.status().shared_bytes;
                self.peak_bytes = self.peak_bytes.max(bytes);
                if self.has_runners() {
                    self.last_bytes = bytes;
                }
            }
            _ => {}
        }
        let first_worker = 1 + self.trainers.len();
        if pid == HUB {
            self.hub.handle(event, &mut self.host);
        } else if pid < first_worker {
            self.trainers[pid - 1].handle(event, &mut self.host);
        } else {
            for pid in first_worker + self.workers.len()..=pid {
                let trainer = self.host.processes[pid].owner.expect("it is a worker");
                self.workers.push(Worker::new(pid, trainer, &self.host));
            }
            self.workers[pid - first_worker].handle(event, &mut self.host);
        }
    }

    fn stop(&mut self, pid: Pid, duration: Option<Micros>) {
        self.host.processes[pid].stops += 1;
        match duration {
            Some(duration) => self.host.post(duration, KERNEL, Event::Continue(pid)),
            None => self.frozen.push(pid),
        }
    }

    fn resume(&mut self, pid: Pid) {
        self.host.processes[pid].stops -= 1;
        for event in std::mem::take(&mut self.host.processes[pid].backlog) {
            self.dispatch(pid, event);
        }
    }

    /// The workers of a trainer that are not frozen.
    fn workers_of(&self, trainer: usize) -> Vec<Pid> {
        let mut workers = self.host.workers_of(trainer + 1);
        workers.retain(|worker| !self.frozen.contains(worker));
        workers
    }

    fn inflict(&mut self, fault: Fault) {
        match fault {
            Fault::KillHub => {
                self.hub = Hub::start(&mut self.host);
                for peer in self.trainers.iter().filter_map(|trainer| trainer.peer) {
                    self.host.send_down(peer, Event::HubLost(peer));
                }
            }
            Fault::StopHub(duration) => self.stop(HUB, Some(duration)),
            Fault::BreakWorkers(trainer) => self.host.processes[trainer + 1].is_broken = true,
            Fault::Outdate(trainer) => {
                self.host.post(0, trainer + 1, Event::Noticed(Change::Outdated))
            }
            Fault::NeedOwnProcess(trainer) => {
                self.host.post(0, trainer + 1, Event::Noticed(Change::NeedsOwnProcess));
            }
            Fault::KillTrainer(trainer) => self.host.kill(trainer + 1),
            Fault::StopTrainer(trainer, duration) => {
                self.stop(trainer + 1, duration);
                for worker in self.host.workers_of(trainer + 1) {
                    self.stop(worker, duration);
                }
            }
            Fault::StopTrainerAlone(trainer, duration) => self.stop(trainer + 1, Some(duration)),
            Fault::Expel(trainer, duration) => {
                self.trainers[trainer].peer.inspect(|peer| self.hub.expel(*peer));
                self.host.post(duration, KERNEL, Event::Kill(trainer + 1));
            }
            Fault::KillWorker(trainer, worker) => {
                self.workers_of(trainer).get(worker).inspect(|pid| self.host.kill(**pid));
            }
            Fault::StopWorker(trainer, worker, duration) => {
                // A trainer may have to wait for its last worker: nobody else runs its code.
                let workers = self.workers_of(trainer);
                if worker < workers.len() && (duration.is_some() || workers.len() > 1) {
                    self.stop(workers[worker], duration);
                }
            }
        }
    }

    fn wind_down(mut self) -> Report {
        (1..self.host.processes.len()).for_each(|pid| self.host.kill(pid));
        let end = self.host.now + 2 * self.host.scenario.latency;
        while self.host.now <= end || self.host.processes[HUB].stops > 0 {
            self.advance();
            std::mem::take(&mut self.frozen).into_iter().for_each(|pid| self.resume(pid));
        }
        self.hub.assert_nothing_leaked();
        let trainers = self.trainers.into_iter().map(|trainer| trainer.record).collect();
        let Host { prepared, checked, caught_up, .. } = self.host;
        Report {
            trainers,
            prepared,
            checked,
            caught_up,
            peak_bytes: self.peak_bytes,
            last_bytes: self.last_bytes,
        }
    }
}
