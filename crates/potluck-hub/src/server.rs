//! The hub's event loop: it carries messages between sockets and a [`Feed`].
//!
//! One thread, which never blocks on a peer. A peer that misbehaves loses its connection.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Link, Listener, Peers, socket_pair};
use potluck_shm::{Allocation, Allocator, OwnedArena, Region, Uninherited, spawn};

use crate::feed::{Feed, Outgoing, PeerId, WorkerInspector};
use crate::protocol::{Progress, ToHub, ToTrainer, ToWorker, VERSION};

/// Runs a hub that a trainer started as a process, until its last trainer has left.
pub fn serve(listener: Listener) -> Result<()> {
    Server::new(Some(listener), OwnedArena::new(Allocator::default())?)?.run()
}

/// Starts a hub for one trainer as a thread, and returns the trainer's socket to it and its memory.
///
/// It answers `top` and `doctor` at `address`. A loader must work without a runtime directory too,
/// so a failure to listen is ignored.
pub fn serve_privately(address: Address) -> Result<(Uninherited, PrivateMemory)> {
    let (near, far) = socket_pair()?;
    let arena = Arc::new(ClosingArena(OwnedArena::new(Allocator::default())?));
    let (sender, blocks) = mpsc::channel();
    let memory = PrivateMemory { blocks, arena: arena.clone() };
    spawn("potluck-hub", move || {
        let mut server = Server::new(address.listen().ok(), arena.0.clone())?;
        server.owner = Some(server.peers.add(far)?);
        server.exclusive_blocks = Some(sender);
        server.run()
    })?;
    Ok((near, memory))
}

/// What a trainer has of a hub that is its own thread. Regions can outlive such a hub.
#[derive(Debug)]
pub struct PrivateMemory {
    /// A hold on the block of each delivery that is exclusive, in the order of the deliveries.
    pub blocks: mpsc::Receiver<Allocation>,
    arena: Arc<ClosingArena>,
}

impl PrivateMemory {
    pub fn arena(&self) -> &OwnedArena {
        &self.arena.0
    }
}

/// Closes the arena once both the hub and the trainer are done with it.
#[derive(Debug)]
struct ClosingArena(OwnedArena);

impl Drop for ClosingArena {
    fn drop(&mut self) {
        self.0.close();
    }
}

struct Server {
    feed: Feed,
    arena: OwnedArena,
    peers: Peers,
    /// The only trainer of a private hub, which ends when that trainer leaves.
    owner: Option<PeerId>,
    exclusive_blocks: Option<mpsc::Sender<Allocation>>,
    started: Instant,
    /// The feed's span, until the first trainer brings the name.
    unnamed_span: Option<tracing::Span>,
}

struct Inspector<'a>(&'a OwnedArena);

impl WorkerInspector for Inspector<'_> {
    fn progress(&mut self, region: Region) -> Progress {
        Progress(self.0.view(region).and_then(|view| view.load_word()).unwrap_or(0))
    }

    /// The id of a worker in another PID namespace names another process here. A wrong answer only
    /// makes its tasks go to others later or sooner.
    fn is_stopped(&mut self, pid: u32) -> bool {
        let stat =
            procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.stat());
        stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
    }
}

impl Server {
    fn new(listener: Option<Listener>, arena: OwnedArena) -> Result<Self> {
        Ok(Self {
            feed: Feed::new(rand::random(), arena.allocator()),
            arena,
            peers: Peers::new(VERSION, listener)?,
            owner: None,
            exclusive_blocks: None,
            started: Instant::now(),
            unnamed_span: None,
        })
    }

    fn run(&mut self) -> Result<()> {
        let span = tracing::error_span!("feed", name = tracing::field::Empty).entered();
        self.unnamed_span = Some(span.clone());
        self.serve().inspect_err(|error| {
            self.peers.ids().into_iter().for_each(|id| self.disconnect(id, error.clone()));
        })
    }

    fn serve(&mut self) -> Result<()> {
        let mut last_tick = Duration::ZERO;
        while match self.owner {
            Some(owner) => self.peers.contains(owner),
            None => !self.peers.should_exit(self.feed.has_trainers()),
        } {
            let until_tick = if self.feed.is_busy() { Feed::TICK } else { Duration::MAX };
            self.peers.flush();
            self.peers.wait(until_tick.min(self.arena.release_unused(Instant::now())))?;
            while let Some((id, message)) = self.peers.pop() {
                if let Err(error) = message.and_then(|message| self.handle(id, message)) {
                    self.disconnect(id, error);
                }
            }
            let now = self.started.elapsed();
            if now - last_tick >= Feed::TICK {
                last_tick = now;
                self.feed.tick(now, &mut Inspector(&self.arena));
            }
            self.feed.step(now)?;
            self.arena.grow()?;
            for (id, message) in self.feed.outgoing() {
                if let Outgoing::Trainer(ToTrainer::Batch(_, delivery)) = &message
                    && let (Some(blocks), Some(part)) =
                        (&self.exclusive_blocks, delivery.exclusive())
                {
                    let _ = blocks.send(self.arena.share(part.block));
                }
                self.peers.send(id, |link| queue(link, &message, &self.arena));
            }
        }
        Ok(())
    }

    fn handle(&mut self, id: PeerId, message: ToHub) -> Result<()> {
        match &message {
            ToHub::Lend(loan) => {
                let worker = self.peers.add_worker(id)?;
                return self.feed.lend(id, worker, *loan).inspect_err(|_| self.remove(worker));
            }
            ToHub::Join(join) => {
                self.peers.identify(id)?;
                if let Some(span) = self.unnamed_span.take() {
                    span.record("name", &join.share);
                }
            }
            _ => {}
        }
        self.feed.handle(id, message, self.started.elapsed(), &mut Inspector(&self.arena))
    }

    /// A peer that is refused may still touch its regions, so they stay until its process ends.
    fn disconnect(&mut self, id: PeerId, error: Error) {
        if error.kind != ErrorKind::Unavailable {
            tracing::warn!(peer = id, cause = ?error.message, "refused");
            self.peers.send(id, |link| match self.feed.is_worker(id) {
                true => link.queue(&ToWorker::Refused(error)),
                false => link.queue(&ToTrainer::Refused(error)),
            });
            self.peers.hang_up(id);
            self.feed.expel(id);
            if self.peers.is_identified(id) && self.owner != Some(id) {
                return;
            }
        }
        self.remove(id);
    }

    fn remove(&mut self, id: PeerId) {
        self.peers.remove(id);
        self.feed.leave(id, &mut Inspector(&self.arena));
    }
}

/// Queues a message of a hub, or of a relay, with the descriptors that belong to it.
pub fn queue(link: &mut Link, message: &Outgoing, arena: &OwnedArena) -> Result<()> {
    match message {
        Outgoing::Trainer(welcome @ ToTrainer::Welcome(_)) => {
            link.introduce(welcome, &[arena.as_fd()])
        }
        Outgoing::Worker(welcome @ ToWorker::Welcome(_)) => {
            link.queue_with(welcome, &[arena.as_fd()])
        }
        Outgoing::Trainer(message) => link.queue(message),
        Outgoing::Worker(message) => link.queue(message),
    }
}
