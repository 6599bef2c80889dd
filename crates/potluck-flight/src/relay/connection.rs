//! Carries messages between one tunnel and this host's trainers and workers, and turns the
//! hub's regions into regions of this host.

use std::collections::VecDeque;
use std::rc::Rc;

use potluck_core::{Error, Result};
use potluck_hub::Outgoing;
use potluck_hub::protocol::{BatchId, Collation, Loan, Pong, TaskKind, ToHub, ToTrainer, ToWorker};
use potluck_hub::server::queue;
use potluck_link::{PeerId, Peers, out_of_turn};
use potluck_shm::{Allocation, Part, Region, View};
use rustc_hash::FxHashMap;

use crate::send_queue::Mark;
use crate::tunnel::Tunnel;
use crate::wire::{Down, Up};

/// Blocks by their serial number. Each trainer or worker that may still read a block holds a
/// reference to it, so that its region is not reused.
type Blocks = FxHashMap<u64, Rc<Allocation>>;

struct RelayConnection<'a> {
    tunnel: Tunnel<Up, Down>,
    blocks: Blocks,
    /// Blocks that the tunnel has yet to read.
    sending: Vec<(Mark, Rc<Allocation>)>,
    /// A peer and its blocks are kept until its connection has closed.
    peers: &'a mut Peers,
    trainers: FxHashMap<PeerId, Trainer>,
    workers: FxHashMap<PeerId, Worker>,
}

#[derive(Default)]
struct Trainer {
    /// The hub's last answer to a ping. The relay answers pings with it at once, because otherwise
    /// a busy network would look like a dead hub.
    pong: Pong,
    /// Whether its batches come from its own `collate_fn`. They may be any pickle, so they are
    /// taken from `collated` alone, and never from the network.
    collates: bool,
    collated: Blocks,
    reading: FxHashMap<BatchId, Vec<Rc<Allocation>>>,
}

struct Worker {
    trainer: PeerId,
    progress: (Allocation, View),
    /// The progress word as it was last sent to the gateway.
    reported: u64,
    tasks: VecDeque<LocalTask>,
    collated_bytes: u64,
}

struct LocalTask {
    block: Allocation,
    /// The blocks that the worker reads.
    _inputs: Vec<Rc<Allocation>>,
    collates: bool,
}

/// Runs until the last trainer has left. Fails when the tunnel does.
pub fn serve(peers: &mut Peers, tunnel: Tunnel<Up, Down>) -> Result<()> {
    tracing::info!("connected to the gateway");
    tunnel.join(peers)?;
    let mut connection = RelayConnection {
        tunnel,
        blocks: Blocks::default(),
        sending: Vec::new(),
        peers,
        trainers: FxHashMap::default(),
        workers: FxHashMap::default(),
    };
    connection.run()
}

impl RelayConnection<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            while let Some((id, message)) = self.peers.pop() {
                if message.and_then(|message| self.handle(id, message)).is_err() {
                    self.remove(id)?;
                }
            }
            while let Some((message, body)) = self.tunnel.receive()? {
                match message {
                    Down::Block(serial) => {
                        self.blocks.insert(serial, body.ok_or_else(out_of_turn)?.allocation.into());
                    }
                    Down::Forget(serial) => drop(self.blocks.remove(&serial)),
                    Down::Trainer(id, message) => self.tell_trainer(id, message)?,
                    Down::Worker(id, message) => self.tell_worker(id, message)?,
                }
            }
            self.sending.retain(|(mark, _)| !self.tunnel.queue.has_passed(*mark));
            if self.tunnel.wait(self.peers)? {
                self.report_progress()?;
                if self.peers.should_exit(!self.trainers.is_empty()) {
                    return Ok(());
                }
            }
        }
    }

    fn remove(&mut self, id: PeerId) -> Result<()> {
        // The last progress word of a worker that crashed names the sample to blame.
        self.report_progress()?;
        self.peers.remove(id);
        self.trainers.remove(&id);
        self.workers.remove(&id);
        self.tunnel.send(&Up::Close(id))
    }

    fn report_progress(&mut self) -> Result<()> {
        for (id, Worker { progress: (_, view), reported, .. }) in &mut self.workers {
            let word = view.load_word()?;
            if std::mem::replace(reported, word) != word {
                self.tunnel.send(&Up::Progress(*id, word))?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, id: PeerId, message: ToHub) -> Result<()> {
        match (&message, self.trainers.get_mut(&id)) {
            _ if self.workers.contains_key(&id) => return self.handle_worker(id, message),
            (ToHub::Join(_), None) => {
                self.peers.identify(id)?;
                self.trainers.insert(id, Trainer::default());
            }
            (ToHub::Status, None) => {}
            (_, None)
            | (
                ToHub::Join(_)
                | ToHub::Status
                | ToHub::Ready(_)
                | ToHub::Enlarge(_)
                | ToHub::Done(..),
                _,
            ) => return Err(out_of_turn()),
            (ToHub::Lend(loan), _) => return self.add_worker(id, *loan),
            (ToHub::Begin(pass), Some(trainer)) => {
                trainer.collates = pass.collation == Collation::Separate;
                trainer.collated.clear();
            }
            (ToHub::Release(batch), Some(trainer)) => drop(trainer.reading.remove(batch)),
            (ToHub::Ping, Some(trainer)) => {
                self.peers.link(id)?.queue(&ToTrainer::Pong(trainer.pong.clone()))?
            }
            _ => {}
        }
        self.tunnel.send(&Up::Say(id, message))
    }

    fn add_worker(&mut self, trainer: PeerId, loan: Loan) -> Result<()> {
        let progress = self.tunnel.arena.allocate_mapped(8)?;
        progress.1.write(0, &[0; 8])?;
        let id = self.peers.add_worker(trainer)?;
        let worker =
            Worker { trainer, progress, reported: 0, tasks: VecDeque::new(), collated_bytes: 0 };
        self.workers.insert(id, worker);
        self.tunnel.send(&Up::Lend { trainer, worker: id, loan })
    }

    fn handle_worker(&mut self, id: PeerId, message: ToHub) -> Result<()> {
        let worker = self.workers.get_mut(&id).ok_or_else(out_of_turn)?;
        match message {
            ToHub::Ready(_) => self.tunnel.send(&Up::Say(id, message)),
            ToHub::Enlarge(bytes) => {
                let LocalTask { block, .. } = worker.tasks.front_mut().ok_or_else(out_of_turn)?;
                block.trim(0);
                *block = self.tunnel.arena.allocate(bytes)?;
                self.peers.link(id)?.queue(&ToWorker::Enlarged(block.region))
            }
            ToHub::Done(task, mut outcome, effort) => {
                let LocalTask { mut block, collates, .. } =
                    worker.tasks.pop_front().ok_or_else(out_of_turn)?;
                block.trim(outcome.bytes);
                let block = Rc::new(block);
                if collates {
                    worker.collated_bytes = std::mem::take(&mut outcome.bytes);
                    let trainer = self.trainers.get_mut(&worker.trainer);
                    trainer.map(|trainer| trainer.collated.insert(task, block.clone()));
                } else if outcome.bytes > 0 {
                    self.blocks.insert(task, block.clone());
                }
                let len = outcome.bytes.min(block.region.len);
                let body = self.tunnel.arena.view(Region { len, ..block.region })?;
                self.tunnel.send_with(&Up::Say(id, ToHub::Done(task, outcome, effort)), &body)?;
                self.sending.push((self.tunnel.queue.mark(), block));
                Ok(())
            }
            _ => Err(out_of_turn()),
        }
    }

    fn send(&mut self, id: PeerId, message: Outgoing) -> Result<()> {
        self.peers.send(id, |link| queue(link, &message, &self.tunnel.arena));
        Ok(())
    }

    fn tell_trainer(&mut self, id: PeerId, mut message: ToTrainer) -> Result<()> {
        match (&mut message, self.trainers.get_mut(&id)) {
            (ToTrainer::Pong(pong), Some(trainer)) => {
                trainer.pong = std::mem::take(pong);
                return Ok(());
            }
            (ToTrainer::Batch(batch, delivery), Some(trainer)) => {
                trainer.pong.prepared = delivery.prepared;
                let blocks = if trainer.collates { &trainer.collated } else { &self.blocks };
                let Ok(held) = localise(&mut delivery.parts, blocks) else {
                    // It was collated for a pass that the trainer has abandoned since.
                    return self.tunnel.send(&Up::Say(id, ToHub::Release(*batch)));
                };
                delivery.parts.iter().for_each(|part| drop(trainer.collated.remove(&part.serial)));
                trainer.reading.insert(*batch, held);
            }
            _ => {}
        }
        self.send(id, Outgoing::Trainer(message))
    }

    fn tell_worker(&mut self, id: PeerId, mut message: ToWorker) -> Result<()> {
        let Some(worker) = self.workers.get_mut(&id) else { return Ok(()) };
        match &mut message {
            ToWorker::Welcome(region) => *region = worker.progress.0.region,
            ToWorker::Task(task) => {
                let collates = matches!(task.kind, TaskKind::Collate { .. });
                let guess = if collates { worker.collated_bytes } else { task.region.len };
                let _inputs = localise(&mut task.inputs, &self.blocks)?;
                let block = self.tunnel.arena.allocate(guess)?;
                task.region = block.region;
                worker.tasks.push_back(LocalTask { block, _inputs, collates });
            }
            ToWorker::Enlarged(_) => return Err(out_of_turn()),
            ToWorker::Refused(_) => {}
        }
        self.send(id, Outgoing::Worker(message))
    }
}

/// Points parts at this host's copies, and returns those for the reader to hold.
fn localise(parts: &mut [Part], blocks: &Blocks) -> Result<Vec<Rc<Allocation>>> {
    let localise = |part: &mut Part| {
        let block =
            blocks.get(&part.serial).ok_or_else(|| Error::internal("a block never came"))?;
        part.block = block.region;
        Ok(block.clone())
    };
    parts.iter_mut().map(localise).collect()
}
