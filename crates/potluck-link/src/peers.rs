//! The event loop of every process that talks to many others.
//!
//! Its owner calls [`Peers::wait`], handles what [`Peers::pop`] gives until that is `None`, queues
//! its answers, and waits again. Nothing blocks on one peer, and the cost of a round depends on
//! how many peers were active in it, not on how many there are.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Resource;
use serde::de::DeserializeOwned;

use crate::frame::MAX_MESSAGE_BYTES;
use crate::{Link, Listener, Process, ProtocolVersion, Wakeup, wait_for};

/// The number of one connection. Numbers start at 1 and are never reused.
pub type PeerId = u64;

/// How long a server that nobody uses waits for a new client.
const LINGER: Duration = Duration::from_secs(2);
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// A connection is closed if it has not identified itself after this many housekeeping rounds.
const ANONYMOUS_ROUNDS: u32 = 5;
/// Descriptors that are kept free, so that a peer too many can still be told why it is refused.
const SPARE_DESCRIPTORS: u64 = 24;
/// In the event queue, a peer's socket has the token `2 * id` and its process `2 * id + 1`.
const LISTENER: u64 = 0;
const WAKEUP: u64 = 1;

struct Peer {
    link: Link,
    anonymous_rounds: u32,
    is_unflushed: bool,
    awaits_room: bool,
}

struct PeerProcess {
    process: Arc<Process>,
    /// For a worker, the process of its trainer.
    parent: Option<Arc<Process>>,
}

pub struct Peers {
    version: ProtocolVersion,
    poller: Uninherited,
    listener: Option<Listener>,
    peers: FxHashMap<PeerId, Peer>,
    processes: FxHashMap<PeerId, PeerProcess>,
    last_id: PeerId,
    /// The peers that may have a message waiting (`Ok`), and those that have failed.
    ready: VecDeque<(PeerId, Result<()>)>,
    unflushed: Vec<PeerId>,
    last_housekeeping: Instant,
    idle_since: Option<Instant>,
    is_replaced: bool,
}

impl Peers {
    /// With a `listener`, new connections are accepted while it waits.
    pub fn new(version: ProtocolVersion, listener: Option<Listener>) -> Result<Self> {
        let poller = Uninherited::open(|| epoll::create(CreateFlags::CLOEXEC));
        let peers = Self {
            version,
            poller: poller.doing("create an event queue")?,
            listener,
            peers: FxHashMap::default(),
            processes: FxHashMap::default(),
            last_id: 0,
            ready: VecDeque::new(),
            unflushed: Vec::new(),
            last_housekeeping: Instant::now(),
            idle_since: None,
            is_replaced: false,
        };
        if let Some(listener) = &peers.listener {
            // Edge-triggered, so that running out of descriptors does not make the loop spin.
            peers.watch(&listener.socket, LISTENER, EventFlags::ET)?;
        }
        Ok(peers)
    }

    /// Makes each notification of `wakeup` end a wait. It needs no reset.
    pub fn wake_on(&self, wakeup: &Wakeup) -> Result<()> {
        self.watch(wakeup.poll(), WAKEUP, EventFlags::ET)
    }

    fn watch(&self, fd: impl AsFd, token: u64, flags: EventFlags) -> Result<()> {
        epoll::add(&self.poller, fd, EventData::new_u64(token), EventFlags::IN | flags)
            .doing("watch a peer")
    }

    /// Adds a connected socket, provided that this user is at its other end.
    pub fn add(&mut self, socket: Uninherited) -> Result<PeerId> {
        self.last_id += 1;
        self.insert(self.last_id, Link::new(socket, self.version)?).map(|()| self.last_id)
    }

    /// Adds a link under a number that the caller chose. Do not mix it with [`add`](Self::add).
    pub fn insert(&mut self, id: PeerId, link: Link) -> Result<()> {
        let token = id.checked_mul(2).filter(|_| id > 0 && !self.contains(id));
        self.watch(&link, token.ok_or_else(out_of_turn)?, EventFlags::empty())?;
        let peer = Peer { link, anonymous_rounds: 0, is_unflushed: false, awaits_room: false };
        self.peers.insert(id, peer);
        tracing::debug!(peer = id, "connected");
        Ok(())
    }

    /// Watches the process that came with a peer's [introduction](Link::introduce). The peer
    /// fails when that process ends, whoever else may hold its socket.
    pub fn identify(&mut self, id: PeerId) -> Result<()> {
        let process = self.link(id)?.process()?;
        self.watch_process(id, process, None)
    }

    /// Adds the worker whose socket and process came with the last message of `trainer`.
    pub fn add_worker(&mut self, trainer: PeerId) -> Result<PeerId> {
        let (socket, process) = (self.link(trainer)?.descriptor()?, self.link(trainer)?.process()?);
        let parent = self.processes.get(&trainer).ok_or_else(out_of_turn)?.process.clone();
        self.check_room()?;
        let id = self.add(socket)?;
        self.watch_process(id, process, Some(parent)).inspect_err(|_| self.remove(id))?;
        Ok(id)
    }

    fn watch_process(
        &mut self,
        id: PeerId,
        process: Process,
        parent: Option<Arc<Process>>,
    ) -> Result<()> {
        if self.is_identified(id) {
            return Err(Error::invalid("a peer introduced itself twice"));
        }
        process.poll().map_or(Ok(()), |fd| self.watch(fd, 2 * id + 1, EventFlags::empty()))?;
        self.processes.insert(id, PeerProcess { process: process.into(), parent });
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if 2 * self.peers.len() as u64 + SPARE_DESCRIPTORS > limit {
            return Err(Errno::MFILE).doing("take another trainer or worker");
        }
        Ok(())
    }

    pub fn contains(&self, id: PeerId) -> bool {
        self.peers.contains_key(&id) || self.is_identified(id)
    }

    pub fn is_identified(&self, id: PeerId) -> bool {
        self.processes.contains_key(&id)
    }

    pub fn any_identified(&self) -> bool {
        !self.processes.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// A peer's link. What is queued on it goes out with the next wait or flush.
    pub fn link(&mut self, id: PeerId) -> Result<&mut Link> {
        let peer = self.peers.get_mut(&id).ok_or_else(|| Error::unavailable("the peer is gone"))?;
        if !std::mem::replace(&mut peer.is_unflushed, true) {
            self.unflushed.push(id);
        }
        Ok(&mut peer.link)
    }

    /// Queues something for a peer, if it is still connected. An error fails only that peer.
    pub fn send(&mut self, id: PeerId, queue: impl FnOnce(&mut Link) -> Result<()>) {
        if let Ok(Err(error)) = self.link(id).map(queue) {
            self.ready.push_back((id, Err(error)));
        }
    }

    /// Writes as much as each socket takes.
    pub fn flush(&mut self) {
        for id in std::mem::take(&mut self.unflushed) {
            if let Err(error) = self.flush_one(id) {
                // A peer that has hung up may have said why, so its messages come first.
                self.read(id);
                self.ready.push_back((id, Err(error)));
            }
        }
    }

    fn flush_one(&mut self, id: PeerId) -> Result<()> {
        let Some(peer) = self.peers.get_mut(&id) else { return Ok(()) };
        peer.is_unflushed = false;
        peer.link.flush()?;
        if peer.link.backlog() > MAX_MESSAGE_BYTES {
            return Err(Error::invalid("a peer keeps asking and does not read"));
        }
        if std::mem::replace(&mut peer.awaits_room, peer.link.backlog() > 0) != peer.awaits_room {
            let out = if peer.awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(
                &self.poller,
                &peer.link,
                EventData::new_u64(2 * id),
                EventFlags::IN | out,
            )
            .doing("watch a peer")?;
        }
        Ok(())
    }

    /// Flushes, and then waits for something to happen, for `timeout` or a second at most.
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.flush();
        if self.last_housekeeping.elapsed() >= HOUSEKEEPING {
            self.keep_house();
        }
        let timeout =
            if self.ready.is_empty() { timeout.min(HOUSEKEEPING) } else { Duration::ZERO };
        // epoll counts in milliseconds, which is too coarse for a model's batch timeout.
        let whole = Duration::from_millis(timeout.as_millis() as u64);
        if whole.is_zero() && !timeout.is_zero() {
            wait_for(&mut [PollFd::new(&self.poller, PollFlags::IN)], Some(timeout))?;
        }
        let (mut events, whole) = ([MaybeUninit::uninit(); 256], Timespec::try_from(whole).ok());
        let (events, _) = match epoll::wait(&self.poller, &mut events, whole.as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            waited => waited.doing("wait for peers")?,
        };
        for token in events.iter().map(|event| event.data.u64()) {
            match token {
                LISTENER => self.accept(),
                WAKEUP => {}
                _ if token % 2 == 0 => self.read(token / 2),
                _ => self.ready.push_back((token / 2, Err(ended()))),
            }
        }
        Ok(())
    }

    fn accept(&mut self) {
        while let Some(socket) = self.listener.as_ref().and_then(Listener::accept) {
            // Another user's connection is closed without an answer.
            let Ok(id) = self.add(socket) else { continue };
            if let Err(error) = self.check_room() {
                return self.ready.push_back((id, Err(error)));
            }
            self.read(id);
        }
    }

    fn read(&mut self, id: PeerId) {
        if let Ok(filled) = self.link(id).map(Link::fill) {
            self.ready.push_back((id, filled));
        }
    }

    fn keep_house(&mut self) {
        self.last_housekeeping = Instant::now();
        for (id, PeerProcess { process, .. }) in &self.processes {
            if process.poll().is_none() && process.has_ended() {
                self.ready.push_back((*id, Err(ended())));
            }
        }
        let Some(listener) = &self.listener else { return };
        self.is_replaced = !listener.claim.is_held();
        for (id, peer) in self.peers.iter_mut().filter(|(id, _)| !self.processes.contains_key(id)) {
            peer.anonymous_rounds += 1;
            if peer.anonymous_rounds > ANONYMOUS_ROUNDS {
                self.ready.push_back((*id, Err(Error::unavailable("it never joined"))));
            }
        }
        for (id, PeerProcess { process, parent }) in &self.processes {
            // A worker normally exits when its trainer dies, but a stopped one cannot.
            if parent.as_ref().is_some_and(|parent| parent.has_ended()) {
                tracing::warn!(peer = id, "killing a worker whose trainer has died");
                process.kill();
            }
        }
    }

    /// The next message of any peer, or the reason why a peer failed. The error is `Unavailable`
    /// if the peer is gone. The caller must then [`remove`](Self::remove) it or hang up on it.
    pub fn pop<M: DeserializeOwned>(&mut self) -> Option<(PeerId, Result<M>)> {
        self.pop_with(|_, link| link.pop())
    }

    /// Like [`pop`](Self::pop), for peers that do not all send one type of message.
    pub fn pop_with<M>(
        &mut self,
        pop: impl Fn(PeerId, &mut Link) -> Result<Option<M>>,
    ) -> Option<(PeerId, Result<M>)> {
        loop {
            let (id, outcome) = self.ready.pop_front()?;
            match outcome.and_then(|()| self.link(id).map_or(Ok(None), |link| pop(id, link))) {
                Ok(Some(message)) => {
                    self.ready.push_front((id, Ok(())));
                    return Some((id, Ok(message)));
                }
                Err(error) if self.contains(id) => {
                    tracing::debug!(peer = id, cause = ?error.message, "disconnected");
                    return Some((id, Err(error)));
                }
                _ => {}
            }
        }
    }

    /// Flushes a peer's link and takes it out. The end of its process is still reported.
    pub fn hang_up(&mut self, id: PeerId) -> Option<Link> {
        let mut link = self.peers.remove(&id)?.link;
        let _ = link.flush();
        // Closing is not enough while another process has a copy of the descriptor.
        let _ = epoll::delete(&self.poller, &link);
        Some(link)
    }

    /// Closes a peer's connection and forgets its process.
    pub fn remove(&mut self, id: PeerId) {
        self.hang_up(id);
        if let Some(PeerProcess { process, .. }) = self.processes.remove(&id) {
            let _ = epoll::delete(&self.poller, &process);
        }
        // A connection may have been waiting for a free descriptor.
        self.accept();
    }

    /// Gives up the server's address. The connections stay open.
    pub fn stop_listening(&mut self) {
        self.listener = None;
    }

    pub fn ids(&self) -> Vec<PeerId> {
        self.peers.keys().copied().collect()
    }

    /// How long the server has been out of use. Call it once in every round.
    pub fn idle_time(&mut self, is_in_use: bool) -> Duration {
        self.idle_since = (!is_in_use).then(|| self.idle_since.unwrap_or_else(Instant::now));
        self.idle_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether the server should exit, because it has long been out of use or because another
    /// has taken its address. In the second case its clients then meet the others at the new one.
    pub fn should_exit(&mut self, is_in_use: bool) -> bool {
        self.idle_time(is_in_use) >= LINGER || self.is_replaced
    }
}

fn ended() -> Error {
    Error::unavailable("its process ended")
}

/// The error for a message that the protocol does not allow at this point.
pub fn out_of_turn() -> Error {
    Error::invalid("a message came out of turn")
}
