//! The sockets of the model's process: who is there, and what they ask.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use potluck_link::{Link, Process, SocketClaim};
use potluck_shm::{Arena, Region, Uninherited};
use rustix::event::epoll::EventFlags;

use super::watch::{Source, Watch};
use super::work::{PeerId, Work};
use crate::protocol::{Failure, Reply, Request, VERSION};
use crate::rows::Outbox;

/// How long the model stays loaded without a user. Leases find it well within that.
const LINGER: Duration = Duration::from_secs(1);
/// A peer with this much unread is not listened to, which bounds what it can queue.
const MAX_BACKLOG: usize = 1 << 20;

struct Peer {
    link: Link,
    role: Role,
    watched_for: EventFlags,
}

impl Peer {
    fn flush(&mut self, id: PeerId, watch: &Watch) -> Result<()> {
        self.link.flush()?;
        let wanted = match self.link.backlog() {
            0 => EventFlags::IN,
            1..MAX_BACKLOG => EventFlags::IN | EventFlags::OUT,
            _ => EventFlags::OUT,
        };
        if std::mem::replace(&mut self.watched_for, wanted) != wanted {
            watch.change(&self.link, Source::Socket(id), wanted)?;
        }
        Ok(())
    }
}

enum Role {
    Unknown,
    Observer,
    Holder(Process),
    Caller(Process),
}

impl Role {
    fn user(&self) -> Option<&Process> {
        match self {
            Self::Holder(process) | Self::Caller(process) => Some(process),
            Self::Unknown | Self::Observer => None,
        }
    }
}

#[derive(PartialEq)]
enum Stage {
    NeedsRecipe,
    HasRecipe(Vec<u8>),
    Loading,
    Loaded,
}

pub struct Server {
    claim: SocketClaim,
    /// `None` once closed.
    listener: Option<Uninherited>,
    watch: Watch,
    process: Process,
    peers: BTreeMap<PeerId, Peer>,
    next_peer: PeerId,
    last_used: Instant,
    stage: Stage,
    /// `None` until the first caller brings the options.
    pub work: Option<Work>,
}

impl Server {
    pub fn new(claim: SocketClaim, listener: Uninherited) -> Result<Self> {
        let watch = Watch::new()?;
        // On the edge, so that running out of descriptors does not make this spin.
        watch.add(&listener, Source::Listener, EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            claim,
            listener: Some(listener),
            watch,
            process: Process::current()?,
            peers: BTreeMap::new(),
            next_peer: 0,
            last_used: Instant::now(),
            stage: Stage::NeedsRecipe,
            work: None,
        })
    }

    /// Waits up to `timeout` for something to happen, handles it, and says whether the
    /// server is still open.
    pub fn serve(&mut self, timeout: Duration) -> bool {
        self.flush();
        let has_users = self.peers.values().any(|peer| peer.role.user().is_some());
        let timeout = if has_users { timeout } else { timeout.min(LINGER / 4) };
        if self.listener.is_none() || self.poll(timeout).is_err() {
            self.close();
            return false;
        }
        self.flush();
        if has_users {
            self.last_used = Instant::now();
        } else if self.last_used.elapsed() > LINGER
            && self.peers.values().all(|peer| matches!(peer.role, Role::Observer))
        {
            self.close();
        }
        self.listener.is_some()
    }

    fn poll(&mut self, timeout: Duration) -> Result<()> {
        for source in self.watch.wait(timeout)? {
            match source {
                Source::Listener => self.accept(),
                Source::Socket(id) if self.listen_to(id).is_ok() => {}
                Source::Socket(id) | Source::Process(id) => self.remove(id),
            }
        }
        Ok(())
    }

    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        while let Ok(socket) = potluck_link::accept(listener) {
            let (id, watched_for) = (self.next_peer, EventFlags::IN);
            self.next_peer += 1;
            if let Ok(link) = Link::new(socket, VERSION)
                && self.watch.add(&link, Source::Socket(id), watched_for).is_ok()
            {
                self.peers.insert(id, Peer { link, role: Role::Unknown, watched_for });
            }
        }
    }

    fn listen_to(&mut self, id: PeerId) -> Result<()> {
        let Some(Peer { link, role, .. }) = self.peers.get_mut(&id) else { return Ok(()) };
        let watched_process = |link: &mut Link| {
            let process = Process::from(link.descriptor()?);
            self.watch.add(&process, Source::Process(id), EventFlags::IN).map(|()| process)
        };
        link.fill()?;
        while let Some(request) = link.pop()? {
            match (request, &mut self.work) {
                (Request::Call { id: call, block, alone }, Some(work)) => {
                    work.call(id, call, block, alone)
                }
                (Request::Release(region), Some(work)) => work.release(id, region),
                (Request::Join { name, options, one_at_a_time }, work) if role.user().is_none() => {
                    *role = Role::Caller(watched_process(link)?);
                    let (inputs, answers) = (Arena::attach(link.descriptor()?)?, Outbox::create()?);
                    let welcome = Reply::Welcome { needs_recipe: self.stage == Stage::NeedsRecipe };
                    link.queue_with(&welcome, &[self.process.as_fd(), answers.as_fd()])?;
                    if self.stage == Stage::Loaded {
                        link.queue(&Reply::Loaded)?;
                    }
                    let work = match work {
                        Some(work) => work,
                        None => work.insert(Work::new(name, options)?),
                    };
                    work.join(id, inputs, answers, one_at_a_time);
                }
                (Request::Recipe { len }, _) => {
                    let view =
                        Arena::attach(link.descriptor()?)?.view(Region { offset: 0, len })?;
                    if self.stage == Stage::NeedsRecipe {
                        let mut recipe = vec![0; view.len()];
                        view.read(0, &mut recipe)?;
                        self.stage = Stage::HasRecipe(recipe);
                    }
                }
                (Request::Hold, _) if role.user().is_none() => {
                    *role = Role::Holder(watched_process(link)?)
                }
                (Request::Ping, _) => link.queue(&Reply::Pong)?,
                (Request::Status, work) if role.user().is_none() => {
                    *role = Role::Observer;
                    let status = work.as_ref().map(|work| work.status(self.stage == Stage::Loaded));
                    link.queue(&Reply::Status(status.map(Box::new)))?;
                }
                _ => return Err(Error::invalid("a request came out of turn")),
            }
        }
        Ok(())
    }

    fn remove(&mut self, id: PeerId) {
        if let Some(Peer { link, role, .. }) = self.peers.remove(&id) {
            self.watch.remove(link);
            role.user().into_iter().for_each(|process| self.watch.remove(process));
        }
        if let Some(work) = &mut self.work {
            work.leave(id);
        }
        // Somebody may have been waiting for a free descriptor.
        self.accept();
    }

    /// Sends what is owed, and drops the peers that are gone.
    pub fn flush(&mut self) {
        let mut lost = Vec::new();
        for (id, reply) in self.work.iter_mut().flat_map(|work| work.replies.drain(..)) {
            if self.peers.get_mut(&id).is_some_and(|peer| peer.link.queue(&reply).is_err()) {
                lost.push(id);
            }
        }
        lost.extend(
            self.peers
                .iter_mut()
                .filter_map(|(id, peer)| peer.flush(*id, &self.watch).err().map(|_| *id)),
        );
        lost.into_iter().for_each(|id| self.remove(id));
    }

    pub fn take_recipe(&mut self) -> Option<Vec<u8>> {
        let Stage::HasRecipe(recipe) = &mut self.stage else { return None };
        let recipe = std::mem::take(recipe);
        self.stage = Stage::Loading;
        Some(recipe)
    }

    pub fn loaded(&mut self, outcome: Result<(), Failure>) {
        let reply = outcome.map_or_else(Reply::LoadFailed, |()| Reply::Loaded);
        for peer in self.peers.values_mut().filter(|peer| matches!(peer.role, Role::Caller(_))) {
            // Only a message over the size limit fails, and then the closing tells.
            let _ = peer.link.queue(&reply);
        }
        match reply {
            Reply::Loaded => self.stage = Stage::Loaded,
            _ => self.close(),
        }
    }

    pub fn close(&mut self) {
        if self.listener.is_some() {
            self.claim.release();
            self.listener = None;
            self.flush();
            self.peers.clear();
            self.work = None;
        }
    }
}
