//! Serves one relay: for each of its trainers and workers, a connection to the hub.
//!
//! Any trouble ends the whole tunnel. The hub then sees those peers leave, and their trainers
//! send their open requests again through a new one.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use potluck_core::{Error, Result};
use potluck_hub::client::{HUB_PATIENCE, Sharing};
use potluck_hub::protocol::{Loan, ToHub, ToTrainer, ToWorker, VERSION};
use potluck_link::{Connection, Link, PeerId, Peers, Process, Watchdog, out_of_turn, socket_pair};
use potluck_shm::{Arena, Region, View};
use rustc_hash::FxHashMap;

use super::mirror::Mirror;
use super::state::Gateway;
use crate::Listing;
use crate::send_queue::Mark;
use crate::tunnel::Tunnel;
use crate::wire::{Down, Up};

pub fn serve(gateway: &Gateway, mut tunnel: Tunnel<Down, Up>) -> Result<()> {
    let mut peers = Peers::new(VERSION, None)?;
    tunnel.join(&peers)?;
    let feed = loop {
        match tunnel.receive()? {
            Some((Up::Open(feed), _)) => break feed,
            Some(_) => return Err(out_of_turn()),
            None => tunnel.wait(&mut peers)?,
        };
    };
    let _span = tracing::error_span!("tunnel", feed = feed.name).entered();
    tracing::info!("a relay connected");
    let mut connection = GatewayConnection {
        gateway,
        sharing: gateway.sharing(&feed),
        feed,
        host: rand::random_range(1..=u32::MAX),
        tunnel,
        peers,
        listings: FxHashMap::default(),
        workers: FxHashMap::default(),
        leaving: Vec::new(),
        hub: None,
        watchdog: Watchdog::new(HUB_PATIENCE, None),
        unanswered: 0,
    };
    connection.run().inspect_err(|error| tracing::info!(cause = ?error.message, "the tunnel ended"))
}

struct GatewayConnection<'a> {
    gateway: &'a Gateway,
    feed: Listing,
    sharing: Sharing,
    host: u32,
    /// This is declared before the links so that it is dropped first. It may still be reading
    /// blocks that the hub frees when a link closes.
    tunnel: Tunnel<Down, Up>,
    /// A link to the hub for each remote trainer and worker, under the relay's number for it.
    peers: Peers,
    /// The gateway lists the feed while a trainer holds one of these. A `potluck lend` process
    /// holds none.
    listings: FxHashMap<PeerId, Arc<Listing>>,
    workers: FxHashMap<PeerId, Worker>,
    /// The hub frees a peer's blocks when its link closes. So the link is kept open until those
    /// blocks have been sent.
    leaving: Vec<(Mark, Link)>,
    hub: Option<Hub>,
    watchdog: Watchdog,
    /// Joins and pings that the hub has not answered.
    unanswered: u32,
}

/// The hub that this tunnel leads to. It cannot change, because each hub numbers its blocks anew.
struct Hub {
    id: u64,
    arena: Arena,
    mirror: Mirror,
}

#[derive(Default)]
struct Worker {
    progress: Option<View>,
    /// The region of each task that the worker has not answered, oldest first.
    regions: VecDeque<Region>,
}

impl GatewayConnection<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            while let Some((message, body)) = self.tunnel.receive()? {
                self.handle_relay(message, body.as_ref().map(|body| &body.bytes))?;
            }
            while let Some((_, message)) = self.peers.pop_with(|id, link| {
                Ok(match self.workers.contains_key(&id) {
                    true => link.pop()?.map(|message| Down::Worker(id, message)),
                    false => link.pop()?.map(|message| Down::Trainer(id, message)),
                })
            }) {
                self.watchdog.heard();
                match message? {
                    Down::Worker(id, message) => self.tell_worker(id, message)?,
                    Down::Trainer(id, message) => self.tell_trainer(id, message)?,
                    Down::Block(_) | Down::Forget(_) => {}
                }
            }
            self.leaving.retain(|(mark, _)| !self.tunnel.queue.has_passed(*mark));
            if let Some(Hub { mirror, .. }) = &mut self.hub {
                if self.listings.is_empty() {
                    mirror.shrink(0);
                }
                mirror.trim(&self.tunnel)?;
            }
            if self.tunnel.wait(&mut self.peers)? {
                self.watchdog.beat(self.unanswered > 0)?;
            }
        }
    }

    fn remove(&mut self, id: PeerId) -> Option<Link> {
        self.listings.remove(&id);
        self.workers.remove(&id);
        self.peers.hang_up(id)
    }

    fn handle_relay(&mut self, message: Up, body: Option<&View>) -> Result<()> {
        match message {
            Up::Open(_) => return Err(out_of_turn()),
            Up::Say(id, message) => self.pass_on(id, message, body)?,
            Up::Lend { trainer, worker, loan } => {
                let Ok(lender) = self.peers.link(trainer) else { return Ok(()) };
                let (near, far) = socket_pair()?;
                let loan = Loan { host: loan.host ^ self.host, ..loan };
                lender
                    .queue_with(&ToHub::Lend(loan), &[far.as_fd(), Process::current()?.as_fd()])?;
                self.peers.insert(worker, Link::new(near, VERSION)?)?;
                self.workers.insert(worker, Worker::default());
            }
            Up::Progress(id, word) => {
                if let Some(Worker { progress: Some(view), .. }) = self.workers.get(&id) {
                    view.write(0, &word.to_le_bytes())?;
                }
            }
            Up::Close(id) => {
                let link = self.remove(id);
                self.leaving.extend(link.map(|link| (self.tunnel.queue.mark(), link)));
                self.unanswered = 0;
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, id: PeerId, message: ToHub, body: Option<&View>) -> Result<()> {
        match &message {
            ToHub::Join(join) => {
                let Connection { link, claim } = self.sharing.connect()?;
                self.peers.insert(id, link)?;
                if self.hub.is_none() {
                    self.watchdog = Watchdog::new(HUB_PATIENCE, Some(claim));
                }
                if !join.lends_only {
                    self.listings.insert(id, self.gateway.list(self.feed.clone()));
                }
                self.unanswered += 1;
                return self.peers.link(id)?.introduce(&message, &[]);
            }
            ToHub::Status => self.peers.insert(id, self.sharing.connect()?.link)?,
            ToHub::Ping => self.unanswered += u32::from(self.peers.contains(id)),
            ToHub::Done(task, outcome, _) => self.store(id, *task, outcome.bytes, body)?,
            ToHub::Lend(_) | ToHub::Enlarge(_) => return Err(out_of_turn()),
            _ => {}
        }
        // The hub may have refused this peer, which the relay has yet to hear.
        self.peers.send(id, |link| link.queue(&message));
        Ok(())
    }

    /// Writes the block of a worker's current task into the hub's memory.
    fn store(&mut self, id: PeerId, serial: u64, len: u64, body: Option<&View>) -> Result<()> {
        if len != body.map_or(0, |body| body.len() as u64) {
            return Err(out_of_turn());
        }
        let mut has_asked = false;
        while let Some(Worker { regions, .. }) = self.workers.get_mut(&id) {
            let region = *regions.front().ok_or_else(out_of_turn)?;
            if region.len >= len {
                regions.pop_front();
                let Hub { arena, mirror, .. } = self.hub.as_mut().ok_or_else(out_of_turn)?;
                let Some(body) = body else { return Ok(()) };
                mirror.add(serial, len);
                let block = arena.view(Region { len, ..region })?;
                block.prepare_for_writing();
                return block.fill_from(body);
            }
            let link = self.peers.link(id)?;
            if !std::mem::replace(&mut has_asked, true) {
                link.queue(&ToHub::Enlarge(len))?;
            }
            let mut next = Some(self.watchdog.receive(link, &|| false)?);
            while let Some(message) = next {
                self.tell_worker(id, message)?;
                next = self.peers.link(id).map_or(Ok(None), Link::pop)?;
            }
        }
        Ok(())
    }

    fn tell_trainer(&mut self, id: PeerId, message: ToTrainer) -> Result<()> {
        if let ToTrainer::Welcome(_) | ToTrainer::Pong(_) | ToTrainer::Refused(_) = message {
            self.unanswered = self.unanswered.saturating_sub(1);
        }
        match &message {
            ToTrainer::Welcome(welcome) => {
                let link = self.peers.link(id)?;
                self.watchdog.process = Some(link.process()?);
                let arena = Arena::attach(link.descriptor()?)?;
                let hub =
                    Hub { id: welcome.hub_id, arena, mirror: Mirror::new(welcome.window_bytes) };
                if self.hub.get_or_insert(hub).id != welcome.hub_id {
                    return Err(Error::unavailable("the hub was replaced"));
                }
            }
            ToTrainer::Batch(_, delivery) => {
                let Hub { arena, mirror, .. } = self.hub.as_mut().ok_or_else(out_of_turn)?;
                mirror.supply(&delivery.parts, arena, &self.tunnel)?;
                mirror.shrink(delivery.window_bytes);
            }
            ToTrainer::Refused(_) | ToTrainer::Status(_) => drop(self.remove(id)),
            _ => {}
        }
        self.tunnel.send(&Down::Trainer(id, message))
    }

    fn tell_worker(&mut self, id: PeerId, mut message: ToWorker) -> Result<()> {
        let Hub { arena, mirror, .. } = self.hub.as_mut().ok_or_else(out_of_turn)?;
        let Some(Worker { progress, regions }) = self.workers.get_mut(&id) else { return Ok(()) };
        match &mut message {
            ToWorker::Welcome(region) => {
                self.peers.link(id)?.descriptor()?;
                *progress = Some(arena.view(*region)?);
            }
            ToWorker::Task(task) => {
                regions.push_back(task.region);
                mirror.supply(&task.inputs, arena, &self.tunnel)?;
            }
            ToWorker::Enlarged(region) => {
                *regions.front_mut().ok_or_else(out_of_turn)? = *region;
                return Ok(());
            }
            ToWorker::Refused(_) => drop(self.remove(id)),
        }
        self.tunnel.send(&Down::Worker(id, message))
    }
}
