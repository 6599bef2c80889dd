//! Serves one relay: for each of its trainers and workers, a connection to the hub.
//!
//! Any trouble ends the whole tunnel. The hub then sees those peers leave, and their trainers
//! replay their ledgers through a new one.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;

use potluck_core::{Error, Result};
use potluck_hub::PeerId;
use potluck_hub::client::{BEAT, BEATS_TO_WELCOME, Hub, SILENT_BEATS, Sharing};
use potluck_hub::protocol::{Loan, ToHub, ToTrainer, ToWorker, VERSION, Welcome, Work};
use potluck_link::{Link, Process, SocketClaim, socket_pair, wait_for};
use potluck_shm::{Arena, Region, View};
use rustix::event::PollFd;

use super::Gateway;
use super::mirror::Mirror;
use crate::Listing;
use crate::outbox::Mark;
use crate::tunnel::Tunnel;
use crate::wire::{Down, Up};

pub fn serve(gateway: &Gateway, mut tunnel: Tunnel<Down, Up>) {
    let mut first_message = || loop {
        wait_for(&mut [tunnel.poll()], None)?;
        tunnel.wake()?;
        if let Some((message, _)) = tunnel.receive()? {
            return Ok::<_, Error>(message);
        }
    };
    if let Ok(Up::Open(feed)) = first_message() {
        let (peers, leaving, attached, unanswered, silent_beats) = Default::default();
        let (sharing, host) = (gateway.sharing(&feed), rand::random_range(1..=u32::MAX));
        let connection = GatewayConnection {
            gateway,
            feed,
            sharing,
            host,
            tunnel,
            peers,
            leaving,
            attached,
            unanswered,
            silent_beats,
        };
        let _ = connection.run();
    }
}

struct GatewayConnection<'a> {
    gateway: &'a Gateway,
    feed: Listing,
    sharing: Sharing,
    host: u32,
    /// Before the links, so that it is dropped before them.
    tunnel: Tunnel<Down, Up>,
    peers: BTreeMap<PeerId, Peer>,
    /// The hub frees a peer's blocks when it hangs up, so that waits until they have been sent.
    leaving: Vec<(Mark, Link)>,
    attached: Option<Attached>,
    /// Joins and pings that the hub has not answered.
    unanswered: u32,
    silent_beats: u32,
}

/// The one hub that this tunnel leads to. Serials mean nothing at another.
struct Attached {
    hub_id: u64,
    hub: Hub,
    mirror: Mirror,
}

struct Peer {
    link: Link,
    role: Role,
}

enum Role {
    /// One that only lends has no entry in the list of feeds.
    Trainer {
        claim: SocketClaim,
        entry: Option<Arc<Listing>>,
    },
    Worker {
        progress: Option<View>,
        regions: VecDeque<Region>,
    },
}

fn out_of_turn() -> Error {
    Error::invalid("a relay spoke out of turn")
}

fn len_of(body: Option<&View>) -> u64 {
    body.map_or(0, |body| body.len() as u64)
}

impl GatewayConnection<'_> {
    fn run(mut self) -> Result<()> {
        loop {
            let mut fds = vec![self.tunnel.poll()];
            fds.extend(
                self.peers.values().map(|peer| PollFd::new(&peer.link, peer.link.interest())),
            );
            wait_for(&mut fds, None)?;
            let ready = self.peers.keys().zip(&fds[1..]).filter(|(_, fd)| !fd.revents().is_empty());
            let ready: Vec<_> = ready.map(|(id, _)| *id).collect();
            for id in ready {
                self.listen_to(id)?;
            }
            if self.tunnel.wake()? {
                self.check_hub()?;
            }
            while let Some((message, body)) = self.tunnel.receive()? {
                self.hear_relay(message, body.as_ref().map(|body| &body.bytes))?;
            }
            self.leaving.retain(|(mark, _)| !self.tunnel.outbox.has_passed(*mark));
            // A hub that hung up may have said why, so reading reports the loss.
            self.peers.values_mut().for_each(|peer| drop(peer.link.flush()));
            if let Some(Attached { mirror, .. }) = &mut self.attached {
                let trains =
                    |peer: &Peer| matches!(peer.role, Role::Trainer { entry: Some(_), .. });
                if !self.peers.values().any(trains) {
                    mirror.shrink(0);
                }
                mirror.trim(&self.tunnel)?;
            }
        }
    }

    fn check_hub(&mut self) -> Result<()> {
        self.silent_beats += u32::from(self.unanswered > 0);
        match &self.attached {
            Some(attached) if self.silent_beats > SILENT_BEATS => attached.hub.kill(),
            None if self.silent_beats > BEATS_TO_WELCOME => {
                for peer in self.peers.values() {
                    if let Role::Trainer { claim, .. } = &peer.role {
                        claim.release();
                    }
                }
            }
            _ => return Ok(()),
        }
        Err(Error::unavailable("the hub does not answer"))
    }

    fn hear_relay(&mut self, message: Up, body: Option<&View>) -> Result<()> {
        match message {
            Up::Open(_) => return Err(out_of_turn()),
            Up::Say(id, message) => self.pass_on(id, message, body)?,
            Up::Lend { trainer, worker, loan } => {
                let Some(lender) = self.peers.get_mut(&trainer) else { return Ok(()) };
                let (near, far) = socket_pair()?;
                let loan = Loan { host: loan.host ^ self.host, ..loan };
                lender
                    .link
                    .queue_with(&ToHub::Lend(loan), &[far.as_fd(), Process::current()?.as_fd()])?;
                let role = Role::Worker { progress: None, regions: VecDeque::new() };
                self.peers.insert(worker, Peer { link: Link::new(near, VERSION)?, role });
            }
            Up::Progress(id, word) => {
                if let Some(Peer { role: Role::Worker { progress: Some(view), .. }, .. }) =
                    self.peers.get(&id)
                {
                    view.write(0, &word.to_le_bytes())?;
                }
            }
            Up::Close(id) => {
                if let Some(Peer { mut link, .. }) = self.peers.remove(&id) {
                    let _ = link.flush();
                    self.leaving.push((self.tunnel.outbox.mark(), link));
                }
                self.unanswered = 0;
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, id: PeerId, message: ToHub, body: Option<&View>) -> Result<()> {
        if matches!(message, ToHub::Join(_) | ToHub::Status) {
            let connection = self.sharing.connect()?;
            let trains = matches!(&message, ToHub::Join(join) if !join.lends_only);
            let entry = trains.then(|| self.gateway.list(self.feed.clone()));
            let role = Role::Trainer { claim: connection.claim, entry };
            self.peers.insert(id, Peer { link: Link::new(connection.socket, VERSION)?, role });
        }
        if let ToHub::Done(task, outcome, _) = &message {
            if outcome.bytes != len_of(body) {
                return Err(out_of_turn());
            }
            self.store(id, *task, body)?;
        }
        // The hub may have refused this peer, which the relay has yet to hear.
        let Some(Peer { link, .. }) = self.peers.get_mut(&id) else { return Ok(()) };
        self.unanswered += u32::from(matches!(message, ToHub::Join(_) | ToHub::Ping(_)));
        match message {
            ToHub::Join(_) => link.queue_with(&message, &[Process::current()?.as_fd()]),
            ToHub::Lend(_) | ToHub::Enlarge(_) => Err(out_of_turn()),
            _ => link.queue(&message),
        }
    }

    /// Writes the block of a worker's current task into the hub's memory.
    fn store(&mut self, id: PeerId, serial: u64, body: Option<&View>) -> Result<()> {
        let (len, mut has_asked) = (len_of(body), false);
        while let Some(Peer { link, role: Role::Worker { regions, .. } }) = self.peers.get_mut(&id)
        {
            let region = *regions.front().ok_or_else(out_of_turn)?;
            if region.len >= len {
                regions.pop_front();
                let Attached { hub, mirror, .. } =
                    self.attached.as_mut().ok_or_else(out_of_turn)?;
                let Some(body) = body else { return Ok(()) };
                mirror.add(serial, len);
                let block = hub.arena.view(Region { len, ..region })?;
                block.prepare_for_writing();
                return block.fill_from(body);
            }
            if !std::mem::replace(&mut has_asked, true) {
                link.queue(&ToHub::Enlarge(len))?;
            }
            let message = link.receive(Some(BEAT * BEATS_TO_WELCOME))?;
            self.tell_worker(id, message.ok_or_else(|| Error::unavailable("the hub is silent"))?)?;
            self.drain(id)?;
        }
        Ok(())
    }

    fn listen_to(&mut self, id: PeerId) -> Result<()> {
        self.silent_beats = 0;
        self.peers.get_mut(&id).map_or(Ok(()), |peer| peer.link.fill())?;
        self.drain(id)
    }

    fn drain(&mut self, id: PeerId) -> Result<()> {
        while let Some(Peer { link, role }) = self.peers.get_mut(&id) {
            if let Role::Trainer { .. } = role {
                let Some(message) = link.pop()? else { break };
                self.tell_trainer(id, message)?;
            } else {
                let Some(message) = link.pop()? else { break };
                self.tell_worker(id, message)?;
            }
        }
        Ok(())
    }

    fn tell_trainer(&mut self, id: PeerId, message: ToTrainer) -> Result<()> {
        if let ToTrainer::Welcome(_) | ToTrainer::Pong(_) | ToTrainer::Refused(_) = message {
            self.unanswered = self.unanswered.saturating_sub(1);
        }
        match &message {
            ToTrainer::Welcome(welcome) => self.attach(id, welcome)?,
            ToTrainer::Batch(_, delivery) => {
                let Attached { hub, mirror, .. } =
                    self.attached.as_mut().ok_or_else(out_of_turn)?;
                mirror.supply(&delivery.parts, &mut hub.arena, &self.tunnel)?;
                mirror.shrink(delivery.window_bytes);
            }
            ToTrainer::Refused(_) | ToTrainer::Status(_) => drop(self.peers.remove(&id)),
            ToTrainer::Failed(..) | ToTrainer::Pong(_) => {}
        }
        self.tunnel.send(&Down::Trainer(id, message))
    }

    fn attach(&mut self, id: PeerId, welcome: &Welcome) -> Result<()> {
        let Some(Peer { link, role: Role::Trainer { claim, .. } }) = self.peers.get_mut(&id) else {
            return Ok(());
        };
        let arena = Arena::attach(link.descriptor()?)?;
        let hub = Hub { arena, process: Some((link.descriptor()?.into(), claim.clone())) };
        let (hub_id, mirror) = (welcome.hub_id, Mirror::new(welcome.window_bytes));
        if self.attached.get_or_insert(Attached { hub_id, hub, mirror }).hub_id != hub_id {
            return Err(Error::unavailable("the hub was replaced"));
        }
        Ok(())
    }

    fn tell_worker(&mut self, id: PeerId, message: ToWorker) -> Result<()> {
        let Attached { hub, mirror, .. } = self.attached.as_mut().ok_or_else(out_of_turn)?;
        let Some(Peer { link, role: Role::Worker { progress, regions } }) = self.peers.get_mut(&id)
        else {
            return Ok(());
        };
        match &message {
            ToWorker::Welcome(region) => {
                link.descriptor()?;
                *progress = Some(hub.arena.view(*region)?);
            }
            ToWorker::Task(task) => {
                regions.push_back(task.region);
                if let Work::Collate { parts, .. } = &task.work {
                    mirror.supply(parts, &mut hub.arena, &self.tunnel)?;
                }
            }
            ToWorker::Enlarged(region) => {
                *regions.front_mut().ok_or_else(out_of_turn)? = *region;
                return Ok(());
            }
            ToWorker::Refused(_) => drop(self.peers.remove(&id)),
        }
        self.tunnel.send(&Down::Worker(id, message))
    }
}
