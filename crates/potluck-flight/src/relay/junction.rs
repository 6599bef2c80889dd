//! Carries messages between one tunnel and this host's trainers and workers, and turns the
//! hub's regions into regions of this host.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Instant;

use potluck_core::{Error, Result};
use potluck_hub::protocol::{
    BatchId, Collation, Loan, Pong, ToHub, ToTrainer, ToWorker, VERSION, Work,
};
use potluck_hub::server::LINGER;
use potluck_hub::{Lease, PeerId};
use potluck_link::{Link, Process, SocketClaim, accept, wait_for};
use potluck_shm::{Part, Uninherited};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};

use crate::outbox::Mark;
use crate::tunnel::Tunnel;
use crate::wire::{Down, Up};

/// Blocks by their serial. Whoever may still read one holds it too.
type Blocks = FxHashMap<u64, Rc<Lease>>;

pub struct Junction {
    tunnel: Tunnel<Up, Down>,
    blocks: Blocks,
    /// Blocks that the tunnel has yet to read.
    sending: Vec<(Mark, Rc<Lease>)>,
    /// A peer, and all that it holds, stays until it has hung up.
    links: BTreeMap<PeerId, Link>,
    trainers: FxHashMap<PeerId, Trainer>,
    workers: FxHashMap<PeerId, Worker>,
    last_id: PeerId,
}

#[derive(Default)]
struct Trainer {
    process: Option<Rc<Process>>,
    /// The hub's last. Pings are answered at once, or a busy network would seem a dead hub.
    pong: Pong,
    /// Whether its batches come from its own `collate_fn`. They may be any pickle, so they are
    /// taken from `collated` alone, and never from the network.
    collates: bool,
    collated: Blocks,
    reading: FxHashMap<BatchId, Vec<Rc<Lease>>>,
}

struct Worker {
    trainer: PeerId,
    process: Process,
    lender: Rc<Process>,
    progress: Lease,
    reported: u64,
    /// For each task its region, and for a collate task the blocks that it reads.
    tasks: VecDeque<(Lease, Option<Vec<Rc<Lease>>>)>,
    collated_bytes: u64,
}

fn out_of_turn() -> Error {
    Error::invalid("a peer spoke out of turn")
}

impl Junction {
    pub fn new(tunnel: Tunnel<Up, Down>) -> Self {
        let (blocks, sending, links, trainers, workers, last_id) = Default::default();
        Self { tunnel, blocks, sending, links, trainers, workers, last_id }
    }

    /// Runs until the last trainer has left. Fails when the tunnel does.
    pub fn run(mut self, claim: &SocketClaim, listener: &Uninherited) -> Result<()> {
        let mut needed = Instant::now();
        loop {
            let mut fds = vec![self.tunnel.poll(), PollFd::new(listener, PollFlags::IN)];
            fds.extend(self.links.values().map(|link| PollFd::new(link, link.interest())));
            wait_for(&mut fds, None)?;
            let has_caller = !fds[1].revents().is_empty();
            let ready = self.links.keys().zip(&fds[2..]).filter(|(_, fd)| !fd.revents().is_empty());
            let ready: Vec<_> = ready.map(|(id, _)| *id).collect();

            if has_caller && let Ok(id) = accept(listener).and_then(|socket| self.admit(socket)) {
                self.trainers.insert(id, Trainer::default());
            }
            for id in ready {
                if self.listen_to(id).is_err() {
                    self.remove(id)?;
                }
            }
            if self.tunnel.wake()? {
                self.look_after_workers()?;
                if self.trainers.values().any(|trainer| trainer.process.is_some()) {
                    needed = Instant::now();
                }
                if needed.elapsed() >= LINGER || !claim.is_held() {
                    return Ok(());
                }
            }
            while let Some((message, body)) = self.tunnel.receive()? {
                match message {
                    Down::Block(serial) => {
                        self.blocks.insert(serial, body.ok_or_else(out_of_turn)?.lease.into());
                    }
                    Down::Forget(serial) => drop(self.blocks.remove(&serial)),
                    Down::Trainer(id, message) => self.tell_trainer(id, message)?,
                    Down::Worker(id, message) => self.tell_worker(id, message)?,
                }
            }
            self.sending.retain(|(mark, _)| !self.tunnel.outbox.has_passed(*mark));
            // A peer that has hung up is noticed by reading.
            self.links.values_mut().for_each(|link| drop(link.flush()));
        }
    }

    fn admit(&mut self, socket: Uninherited) -> Result<PeerId> {
        self.last_id += 1;
        self.links.insert(self.last_id, Link::new(socket, VERSION)?);
        Ok(self.last_id)
    }

    fn link(&mut self, id: PeerId) -> Result<&mut Link> {
        self.links.get_mut(&id).ok_or_else(out_of_turn)
    }

    fn remove(&mut self, id: PeerId) -> Result<()> {
        // The last word of a worker that crashed names the sample to blame.
        self.look_after_workers()?;
        self.links.remove(&id);
        self.trainers.remove(&id);
        self.workers.remove(&id);
        self.tunnel.send(&Up::Close(id))
    }

    fn look_after_workers(&mut self) -> Result<()> {
        for (id, worker) in &mut self.workers {
            let word = self.tunnel.shelf.view(&worker.progress, 8)?.load_word()?;
            if std::mem::replace(&mut worker.reported, word) != word {
                self.tunnel.send(&Up::Progress(*id, word))?;
            }
            // A worker that is stopped cannot see that its trainer has died.
            if !self.trainers.contains_key(&worker.trainer) && worker.lender.has_ended() {
                worker.process.kill();
            }
        }
        Ok(())
    }

    fn listen_to(&mut self, id: PeerId) -> Result<()> {
        self.link(id)?.fill()?;
        while let Some(message) = self.link(id)?.pop()? {
            match message {
                ToHub::Lend(loan) => self.add_worker(id, loan)?,
                message if self.workers.contains_key(&id) => self.hear_worker(id, message)?,
                message => self.hear_trainer(id, message)?,
            }
        }
        Ok(())
    }

    fn add_worker(&mut self, trainer: PeerId, loan: Loan) -> Result<()> {
        let link = self.link(trainer)?;
        let (socket, process) = (link.descriptor()?, link.descriptor()?.into());
        let lender = self.trainers.get(&trainer).and_then(|trainer| trainer.process.clone());
        let (lender, progress) = (lender.ok_or_else(out_of_turn)?, self.tunnel.shelf.lease(8)?);
        self.tunnel.shelf.view(&progress, 8)?.write(0, &[0; 8])?;
        let (id, (reported, tasks, collated_bytes)) = (self.admit(socket)?, Default::default());
        let worker = Worker { trainer, process, lender, progress, reported, tasks, collated_bytes };
        self.workers.insert(id, worker);
        self.tunnel.send(&Up::Lend { trainer, worker: id, loan })
    }

    fn hear_trainer(&mut self, id: PeerId, message: ToHub) -> Result<()> {
        let (link, trainer) =
            self.links.get_mut(&id).zip(self.trainers.get_mut(&id)).ok_or_else(out_of_turn)?;
        match &message {
            ToHub::Join(_) if trainer.process.is_none() => {
                trainer.process = Some(Rc::new(link.descriptor()?.into()));
            }
            ToHub::Status if trainer.process.is_none() => {}
            ToHub::Begin(pass) => {
                trainer.collates = pass.collation == Collation::Separate;
                trainer.collated.clear();
            }
            ToHub::Release(batch) => drop(trainer.reading.remove(batch)),
            ToHub::Ping(_) => link.queue(&ToTrainer::Pong(trainer.pong.clone()))?,
            ToHub::Request(..) | ToHub::Substitute(..) | ToHub::Report(_) => {}
            _ => return Err(out_of_turn()),
        }
        self.tunnel.send(&Up::Say(id, message))
    }

    fn hear_worker(&mut self, id: PeerId, message: ToHub) -> Result<()> {
        let (link, worker) =
            self.links.get_mut(&id).zip(self.workers.get_mut(&id)).ok_or_else(out_of_turn)?;
        match message {
            ToHub::Ready(_) => self.tunnel.send(&Up::Say(id, message)),
            ToHub::Enlarge(bytes) => {
                let (lease, _) = worker.tasks.front_mut().ok_or_else(out_of_turn)?;
                lease.trim(0);
                *lease = self.tunnel.shelf.lease(bytes)?;
                link.queue(&ToWorker::Enlarged(lease.region))
            }
            ToHub::Done(task, mut outcome, effort) => {
                let (mut lease, inputs) = worker.tasks.pop_front().ok_or_else(out_of_turn)?;
                lease.trim(outcome.bytes);
                let mut shelved = Some(&mut self.blocks).filter(|_| outcome.bytes > 0);
                if inputs.is_some() {
                    worker.collated_bytes = std::mem::take(&mut outcome.bytes);
                    shelved =
                        self.trainers.get_mut(&worker.trainer).map(|trainer| &mut trainer.collated);
                }
                let lease = Rc::new(lease);
                shelved.map(|blocks| blocks.insert(task, lease.clone()));
                let body = self.tunnel.shelf.view(&lease, outcome.bytes)?;
                self.tunnel.send_with(&Up::Say(id, ToHub::Done(task, outcome, effort)), &body)?;
                self.sending.push((self.tunnel.outbox.mark(), lease));
                Ok(())
            }
            _ => Err(out_of_turn()),
        }
    }

    fn tell_trainer(&mut self, id: PeerId, mut message: ToTrainer) -> Result<()> {
        let Some((link, trainer)) = self.links.get_mut(&id).zip(self.trainers.get_mut(&id)) else {
            return Ok(());
        };
        match &mut message {
            ToTrainer::Welcome(_) => {
                let process = Process::current()?;
                return link
                    .queue_with(&message, &[self.tunnel.shelf.file()?.as_fd(), process.as_fd()]);
            }
            ToTrainer::Pong(pong) => {
                trainer.pong = std::mem::take(pong);
                return Ok(());
            }
            ToTrainer::Batch(batch, delivery) => {
                trainer.pong.prepared = delivery.prepared;
                let blocks = if trainer.collates { &trainer.collated } else { &self.blocks };
                let Ok(held) = localise(&mut delivery.parts, blocks) else {
                    // It was collated for a pass that the trainer has abandoned since.
                    return self.tunnel.send(&Up::Say(id, ToHub::Release(*batch)));
                };
                delivery.parts.iter().for_each(|part| drop(trainer.collated.remove(&part.serial)));
                trainer.reading.insert(*batch, held);
            }
            ToTrainer::Failed(..) | ToTrainer::Refused(_) | ToTrainer::Status(_) => {}
        }
        link.queue(&message)
    }

    fn tell_worker(&mut self, id: PeerId, mut message: ToWorker) -> Result<()> {
        let Some((link, worker)) = self.links.get_mut(&id).zip(self.workers.get_mut(&id)) else {
            return Ok(());
        };
        match &mut message {
            ToWorker::Welcome(region) => {
                *region = worker.progress.region;
                return link.queue_with(&message, &[self.tunnel.shelf.file()?.as_fd()]);
            }
            ToWorker::Task(task) => {
                let (guess, inputs) = match &mut task.work {
                    Work::Collate { parts, .. } => {
                        (worker.collated_bytes, Some(localise(parts, &self.blocks)?))
                    }
                    _ => (task.region.len, None),
                };
                let lease = self.tunnel.shelf.lease(guess)?;
                task.region = lease.region;
                worker.tasks.push_back((lease, inputs));
            }
            ToWorker::Enlarged(_) => return Err(out_of_turn()),
            ToWorker::Refused(_) => {}
        }
        link.queue(&message)
    }
}

/// Points parts at this host's copies, and returns those for the reader to hold.
fn localise(parts: &mut [Part], blocks: &Blocks) -> Result<Vec<Rc<Lease>>> {
    let localise = |part: &mut Part| {
        let lease =
            blocks.get(&part.serial).ok_or_else(|| Error::internal("a block never came"))?;
        part.block = lease.region;
        Ok(lease.clone())
    };
    parts.iter_mut().map(localise).collect()
}
