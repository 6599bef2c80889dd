//! The hub's event loop: it carries messages between sockets and a [`Feed`].
//!
//! One thread, which never blocks on a peer. A peer that misbehaves loses its connection.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_link::frame::MAX_MESSAGE_BYTES;
use potluck_link::{Link, Process, SocketClaim, accept, socket_pair};
use potluck_shm::{Arena, Doing, Region, Uninherited};
use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::Resource;

use crate::protocol::{Progress, ToHub, ToTrainer, ToWorker, VERSION};
use crate::{Feed, Outgoing, PeerId};

/// How long a hub without trainers waits for one. Its window may still serve a latecomer.
pub const LINGER: Duration = Duration::from_secs(2);
/// How long a connection may stay without joining.
const STRANGER_PATIENCE: Duration = Duration::from_secs(5);
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// Descriptors kept free, so that a peer too many can still be told why it is refused.
const SPARE_DESCRIPTORS: u64 = 24;
/// A peer's socket has the token `2 * id`, and its process `2 * id + 1`. Ids start at 1.
const LISTENER: u64 = 0;

/// Runs a hub that a trainer started as a process, until its last trainer has left.
pub fn serve(claim: &SocketClaim, listener: Uninherited) -> Result<()> {
    let mut server = Server::new()?;
    server.watch(&listener, LISTENER)?;
    server.door = Some((claim.clone(), listener));
    server.run()
}

/// Starts a hub for one trainer as a thread, and returns the trainer's socket to it.
pub fn serve_privately() -> Result<Uninherited> {
    let (near, far) = socket_pair()?;
    let run = move || {
        let mut server = Server::new()?;
        server.admit(far)?;
        server.run()
    };
    std::thread::Builder::new().name("potluck-hub".into()).spawn(run).doing("start a thread")?;
    Ok(near)
}

struct Peer {
    /// `None` once it is expelled. It is then kept until its process ends.
    link: Option<Link>,
    process: Option<Rc<Process>>,
    /// For a worker, its trainer's process.
    lender: Option<Rc<Process>>,
    since: Instant,
    awaits_room: bool,
}

struct Server {
    feed: Feed,
    arena: Arena,
    poller: Uninherited,
    door: Option<(SocketClaim, Uninherited)>,
    peers: FxHashMap<PeerId, Peer>,
    last_id: PeerId,
    unflushed: BTreeSet<PeerId>,
    born: Instant,
}

fn read_progress(arena: &mut Arena) -> impl FnMut(Region) -> Progress {
    |region| Progress(arena.view(region).and_then(|view| view.load_word()).unwrap_or(0))
}

impl Server {
    fn new() -> Result<Self> {
        let poller = Uninherited::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        Ok(Self {
            feed: Feed::new(rand::random()),
            arena: Arena::create()?,
            poller: poller.doing("create an event queue")?,
            door: None,
            peers: FxHashMap::default(),
            last_id: 0,
            unflushed: BTreeSet::new(),
            born: Instant::now(),
        })
    }

    fn run(&mut self) -> Result<()> {
        self.serve_peers().inspect_err(|error| {
            let peers: Vec<_> = self.peers.keys().copied().collect();
            peers.into_iter().for_each(|peer| self.expel(peer, error.clone()));
        })
    }

    fn serve_peers(&mut self) -> Result<()> {
        let mut events = Vec::with_capacity(256);
        let [mut ticked, mut tidied, mut had_trainers] = [self.born; 3];
        loop {
            let timeout = if self.feed.is_busy() { Feed::TICK } else { HOUSEKEEPING };
            let timeout = Timespec::try_from(timeout).ok();
            events.clear();
            match epoll::wait(
                &self.poller,
                rustix::buffer::spare_capacity(&mut events),
                timeout.as_ref(),
            ) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(cause).doing("wait for peers"),
            }
            let now = Instant::now();
            if self.feed.has_trainers() {
                had_trainers = now;
            }
            for event in &events {
                match event.data.u64() {
                    LISTENER => self.accept(),
                    token if token % 2 == 0 => self.listen_to(token / 2),
                    token => self.remove(token / 2),
                }
            }
            if now - ticked >= Feed::TICK {
                ticked = now;
                self.feed.tick(now - self.born, &mut read_progress(&mut self.arena));
            }
            self.respond()?;

            let Some((claim, _)) = &self.door else {
                if self.peers.contains_key(&1) { continue } else { return Ok(()) }
            };
            if now - tidied >= HOUSEKEEPING {
                tidied = now;
                // An unseated hub leaves, so that its trainers meet the others at the new one.
                let is_unseated = !claim.is_held();
                self.tidy(now);
                if is_unseated || !self.feed.has_trainers() && now - had_trainers >= LINGER {
                    return Ok(());
                }
            }
        }
    }

    fn tidy(&mut self, now: Instant) {
        let mut strangers = Vec::new();
        for (id, peer) in &self.peers {
            match (&peer.process, &peer.lender) {
                (None, _) if now - peer.since > STRANGER_PATIENCE => strangers.push(*id),
                // A worker that is stopped cannot see that its trainer has died.
                (Some(worker), Some(trainer)) if trainer.has_ended() => worker.kill(),
                _ => {}
            }
        }
        strangers.into_iter().for_each(|id| self.remove(id));
    }

    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.poller, fd, EventData::new_u64(token), EventFlags::IN)
            .doing("watch a peer")
    }

    fn accept(&mut self) {
        let Some((_, listener)) = &self.door else { return };
        // Another user's connection is closed without a word.
        if let Ok(peer) = accept(listener).and_then(|socket| self.admit(socket))
            && let Err(error) = self.check_room()
        {
            self.expel(peer, error);
        }
    }

    fn admit(&mut self, socket: Uninherited) -> Result<PeerId> {
        let link = Link::new(socket, VERSION)?;
        self.last_id += 1;
        self.watch(&link, 2 * self.last_id)?;
        let peer = Peer {
            link: Some(link),
            process: None,
            lender: None,
            since: Instant::now(),
            awaits_room: false,
        };
        self.peers.insert(self.last_id, peer);
        Ok(self.last_id)
    }

    fn check_room(&self) -> Result<()> {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if 2 * self.peers.len() as u64 + SPARE_DESCRIPTORS > limit {
            return Err(rustix::io::Errno::MFILE).doing("take another trainer or worker");
        }
        Ok(())
    }

    fn link(&mut self, id: PeerId) -> Result<&mut Link> {
        let link = self.peers.get_mut(&id).and_then(|peer| peer.link.as_mut());
        link.ok_or_else(|| Error::internal("the peer is gone"))
    }

    fn listen_to(&mut self, id: PeerId) {
        if self.link(id).is_ok() {
            self.unflushed.insert(id);
            let outcome = self.read(id);
            self.settle(id, outcome);
        }
    }

    fn read(&mut self, id: PeerId) -> Result<()> {
        self.link(id)?.fill()?;
        while let Some(message) = self.link(id)?.pop()? {
            if let ToHub::Lend(loan) = message {
                let (socket, process) =
                    (self.link(id)?.descriptor()?, self.link(id)?.descriptor()?);
                self.check_room()?;
                let worker = self.admit(socket)?;
                self.follow(worker, process)?;
                let lender = self.peers.get(&id).and_then(|peer| peer.process.clone());
                self.peers.entry(worker).and_modify(|peer| peer.lender = lender);
                self.feed.lend(id, worker, loan).inspect_err(|_| self.remove(worker))?;
                continue;
            }
            if let ToHub::Join(_) = message {
                let process = self.link(id)?.descriptor()?;
                self.follow(id, process)?;
            }
            self.feed.handle(
                id,
                message,
                self.born.elapsed(),
                &mut read_progress(&mut self.arena),
            )?;
        }
        Ok(())
    }

    fn follow(&mut self, id: PeerId, process: Uninherited) -> Result<()> {
        if self.peers.get(&id).is_none_or(|peer| peer.process.is_some()) {
            return Err(Error::invalid("a peer introduced itself twice"));
        }
        self.watch(&process, 2 * id + 1)?;
        self.peers.entry(id).and_modify(|peer| peer.process = Some(Rc::new(process.into())));
        Ok(())
    }

    /// Steps the feed and sends what it says, until no further peer is lost on the way.
    fn respond(&mut self) -> Result<()> {
        loop {
            self.feed.step(self.born.elapsed())?;
            self.arena.grow(self.feed.extent())?;
            let mut lost = Vec::new();
            for (id, message) in self.feed.outgoing() {
                self.unflushed.insert(id);
                lost.extend(self.queue(id, &message).err().map(|error| (id, error)));
            }
            for id in std::mem::take(&mut self.unflushed) {
                lost.extend(self.flush(id).err().map(|error| (id, error)));
            }
            if lost.is_empty() {
                return Ok(());
            }
            lost.into_iter().for_each(|(id, error)| self.settle(id, Err(error)));
        }
    }

    fn queue(&mut self, id: PeerId, message: &Outgoing) -> Result<()> {
        let Some(Peer { link: Some(link), .. }) = self.peers.get_mut(&id) else { return Ok(()) };
        match message {
            Outgoing::Trainer(welcome @ ToTrainer::Welcome(_)) => {
                link.queue_with(welcome, &[self.arena.as_fd(), Process::current()?.as_fd()])
            }
            Outgoing::Worker(welcome @ ToWorker::Welcome(_)) => {
                link.queue_with(welcome, &[self.arena.as_fd()])
            }
            Outgoing::Trainer(message) => link.queue(message),
            Outgoing::Worker(message) => link.queue(message),
        }
    }

    fn flush(&mut self, id: PeerId) -> Result<()> {
        let Some(Peer { link: Some(link), awaits_room, .. }) = self.peers.get_mut(&id) else {
            return Ok(());
        };
        link.flush()?;
        if link.backlog() > MAX_MESSAGE_BYTES {
            return Err(Error::invalid("a peer keeps asking and does not read"));
        }
        if std::mem::replace(awaits_room, link.backlog() > 0) != *awaits_room {
            let flags =
                if *awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.poller, &*link, EventData::new_u64(2 * id), flags)
                .doing("watch a peer")?;
        }
        Ok(())
    }

    fn settle(&mut self, id: PeerId, outcome: Result<()>) {
        match outcome {
            Ok(()) => {}
            Err(error) if error.kind == ErrorKind::Unavailable => self.remove(id),
            Err(error) => self.expel(id, error),
        }
    }

    fn hang_up(&mut self, id: PeerId) -> Option<Link> {
        let link = self.peers.get_mut(&id)?.link.take()?;
        // Closing is not enough while a descriptor in flight shares the registration.
        let _ = epoll::delete(&self.poller, &link);
        Some(link)
    }

    fn expel(&mut self, id: PeerId, error: Error) {
        let is_worker = self.feed.is_worker(id);
        if let Some(mut link) = self.hang_up(id) {
            let _ = match is_worker {
                true => link.queue(&ToWorker::Refused(error)),
                false => link.queue(&ToTrainer::Refused(error)),
            };
            let _ = link.flush();
        }
        self.feed.expel(id);
        if self.door.is_none() && !is_worker
            || self.peers.get(&id).is_some_and(|peer| peer.process.is_none())
        {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: PeerId) {
        self.hang_up(id);
        if let Some(process) = self.peers.remove(&id).and_then(|peer| peer.process) {
            let _ = epoll::delete(&self.poller, &process);
        }
        self.feed.leave(id, &mut read_progress(&mut self.arena));
    }
}
