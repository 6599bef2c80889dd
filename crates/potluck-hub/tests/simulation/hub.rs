//! What the server does around the real [`Feed`].

use std::time::Duration;

use potluck_hub::protocol::{
    Join, Loan, Outcome, Progress, Request, RequestKind, TaskTime, ToHub, ToTrainer, ToWorker,
};
use potluck_hub::{Feed, Outgoing, PeerId, WorkerInspector};
use rand::RngExt;
use rustc_hash::FxHashSet;

use crate::host::{Event, HUB, Host, Process};
use crate::memory::{Memory, Purpose};
use crate::scenario::Micros;

pub struct Hub {
    pub feed: Feed,
    generation: usize,
    /// The peers that it listens to.
    peers: FxHashSet<PeerId>,
}

struct Inspector<'a>(&'a Memory, &'a [Process]);

impl WorkerInspector for Inspector<'_> {
    fn progress(&mut self, region: potluck_shm::Region) -> Progress {
        self.0.progress(region)
    }

    fn is_stopped(&mut self, pid: u32) -> bool {
        self.1.get(pid as usize).is_some_and(|process| process.stops > 0)
    }
}

impl Hub {
    pub fn start(host: &mut Host) -> Self {
        host.memories.push(Memory::default());
        let generation = host.memories.len() - 1;
        Self {
            feed: Feed::new(host.rng.random(), Default::default()),
            generation,
            peers: FxHashSet::default(),
        }
    }

    pub fn expel(&mut self, peer: PeerId) {
        if self.peers.remove(&peer) {
            self.feed.expel(peer);
        }
    }

    pub fn handle(&mut self, event: Event, host: &mut Host) {
        let now = Duration::from_micros(host.now);
        let memory = &host.memories[self.generation];
        let progress = &mut Inspector(memory, &host.processes);
        match event {
            Event::Tick => {
                self.feed.tick(now, progress);
                host.post(Feed::TICK.as_micros() as Micros, HUB, Event::Tick);
            }
            Event::ToHub(peer, message) => {
                let connection = &host.connections[peer as usize];
                match message {
                    ToHub::Join(_) if connection.hub == self.generation => {
                        self.peers.insert(peer);
                    }
                    _ if !self.peers.contains(&peer) => return,
                    _ => {}
                }
                self.feed.handle(peer, message, now, progress).expect("a good peer was refused");
            }
            Event::Lend(trainer, worker, loan) if self.peers.contains(&trainer) => {
                self.peers.insert(worker);
                self.feed.lend(trainer, worker, loan).expect("a good loan was refused");
            }
            Event::Closed(peer) => {
                self.peers.remove(&peer);
                self.feed.leave(peer, progress);
            }
            _ => return,
        }
        self.feed.step(now).expect("the hub gave up");
        for (peer, message) in self.feed.outgoing() {
            if host.connection(peer).is_open {
                self.send(peer, message, host);
            }
        }
    }

    fn send(&mut self, peer: PeerId, message: Outgoing, host: &mut Host) {
        let extent = self.feed.extent();
        let mut grant = |purpose, region: potluck_shm::Region| {
            assert!(region.offset + region.len <= extent, "{region:?} is outside the arena");
            host.memory(peer).grant(peer, purpose, region);
        };
        match &message {
            Outgoing::Trainer(ToTrainer::Batch(id, delivery)) => {
                delivery.parts.iter().for_each(|part| grant(Purpose::Batch(*id), part.block));
            }
            Outgoing::Worker(ToWorker::Welcome(region)) => grant(Purpose::Progress, *region),
            Outgoing::Worker(ToWorker::Enlarged(region)) => grant(Purpose::Enlarged, *region),
            Outgoing::Worker(ToWorker::Task(task)) => {
                grant(Purpose::Output(task.id), task.region);
                task.inputs.iter().for_each(|part| grant(Purpose::Input(task.id), part.block));
            }
            _ => {}
        }
        let event = match message {
            Outgoing::Trainer(message) => Event::ToTrainer(peer, message),
            Outgoing::Worker(message) => Event::ToWorker(peer, message),
        };
        host.send_down(peer, event);
    }

    /// Once everyone has left, pushes a block larger than the window through it. Whatever
    /// else is in use after that was never in the window, and has leaked.
    pub fn assert_nothing_leaked(mut self) {
        let status = self.feed.status();
        assert!(status.trainers.is_empty() && status.workers.is_empty(), "{status:?}");
        assert!(status.shared_bytes <= status.window_bytes, "{status:?}");

        let [scout, trainer, worker] = [0, 1, 2].map(|n| PeerId::MAX - n);
        let bytes = (status.window_limit + 1).next_multiple_of(64);
        let progress = &mut Inspector(&Memory::default(), &[]);
        let mut say = |feed: &mut Feed, peer, message| {
            feed.handle(peer, message, Duration::ZERO, progress).unwrap();
            feed.step(Duration::ZERO).unwrap();
        };
        let (feed, join) = (&mut self.feed, Join::default());
        say(feed, scout, ToHub::Join(join.clone()));
        let Some((_, Outgoing::Trainer(ToTrainer::Welcome(welcome)))) = feed.outgoing().pop()
        else {
            panic!("the hub welcomes nobody");
        };
        // From the window's end, so that its block is the newest.
        let cursor = Some((welcome.hub_id, u64::MAX));
        say(feed, trainer, ToHub::Join(Join { cursor, ..join }));
        feed.lend(trainer, worker, Loan { number: 0, pid: 0, standby: false, host: 0 }).unwrap();
        say(feed, worker, ToHub::Ready(vec![0]));
        let request = Request { kind: RequestKind::Latest(1 << 20), collate_seed: 0, lane: None };
        say(feed, trainer, ToHub::Request(0, request));
        let task = feed.outgoing().into_iter().find_map(|(_, message)| match message {
            Outgoing::Worker(ToWorker::Task(task)) => Some(task.id),
            _ => None,
        });
        say(feed, worker, ToHub::Enlarge(bytes));
        let outcome = Outcome { bytes, rows: 1, ..Outcome::default() };
        say(feed, worker, ToHub::Done(task.unwrap(), outcome, TaskTime::default()));
        [scout, trainer, worker].into_iter().for_each(|peer| feed.leave(peer, progress));
        let left = feed.status().shared_bytes;
        assert!(left == 0 || left == bytes, "{left} bytes are in use, not 0 or {bytes}");
    }
}
