//! The process that listens on an endpoint, for all the feeds that name it.

mod arrow;
mod connection;
mod mirror;
mod reader;
mod service;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use potluck_core::Result;
use potluck_hub::client::Sharing;
use potluck_hub::server::LINGER;
use potluck_link::{Link, Process, RuntimeDir, SocketClaim, Token, accept, wait_for};
use potluck_shm::Uninherited;
use rustix::event::{PollFd, PollFlags};

use crate::dial::Network;
use crate::wire::VERSION;
use crate::{Endpoint, Listing};

struct Gateway {
    endpoint: Endpoint,
    token: Token,
    hub_command: Vec<OsString>,
    /// A feed is listed for as long as one of its trainers holds its entry.
    feeds: Mutex<Vec<Weak<Listing>>>,
}

impl Gateway {
    fn list(&self, feed: Listing) -> Arc<Listing> {
        let feed = Arc::new(feed);
        self.feeds.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&feed));
        feed
    }

    fn feeds(&self) -> Vec<Listing> {
        let mut feeds = self.feeds.lock().unwrap_or_else(PoisonError::into_inner);
        feeds.retain(|feed| feed.strong_count() > 0);
        let sorted: BTreeSet<_> = feeds.iter().filter_map(Weak::upgrade).collect();
        let mut sorted: Vec<_> = sorted.iter().map(|feed| Listing::clone(feed)).collect();
        sorted.dedup_by(|a, b| {
            (&a.name, &a.order, &a.fingerprint) == (&b.name, &b.order, &b.fingerprint)
        });
        sorted
    }

    /// How to reach a feed's hub, as a trainer of this host would.
    fn sharing(&self, feed: &Listing) -> Sharing {
        Sharing {
            name: feed.name.clone(),
            order: feed.order.clone(),
            fingerprint: self.endpoint.scope(&feed.fingerprint),
            parts: feed.parts.clone(),
            window_bytes: feed.window_bytes,
            directory: RuntimeDir::default_path(),
            hub_command: self.hub_command.clone(),
            lends_only: false,
        }
    }
}

/// A connection from a [`GatewaySupervisor`](crate::GatewaySupervisor).
struct Kept {
    link: Link,
    /// `None` until it has spoken.
    entry: Option<Option<Arc<Listing>>>,
}

impl Kept {
    fn answer(&mut self, gateway: &Gateway, listens: &Result<()>) -> Result<()> {
        self.link.fill()?;
        while let Some(feed) = self.link.pop::<Option<Listing>>()? {
            if self.entry.is_some() {
                self.link.queue(listens)?;
            } else {
                self.entry = Some(feed.map(|feed| gateway.list(feed)));
                self.link.queue_with(listens, &[Process::current()?.as_fd()])?;
            }
        }
        self.link.flush()
    }
}

/// Runs until no process of this host keeps it and no trainer of another uses it.
pub fn serve(
    claim: &SocketClaim,
    listener: &Uninherited,
    endpoint: Endpoint,
    hub_command: Vec<OsString>,
) -> Result<()> {
    let token = Token::from_env()?;
    let gateway = Arc::new(Gateway { endpoint, token, hub_command, feeds: Mutex::default() });
    let network = Network::start()?;
    let listens = service::listen(&network, &gateway);

    let (mut supervisors, mut needed) = (Vec::<Kept>::new(), Instant::now());
    while claim.is_held() && needed.elapsed() < LINGER {
        let mut fds = vec![PollFd::new(listener, PollFlags::IN)];
        fds.extend(supervisors.iter().map(|kept| PollFd::new(&kept.link, kept.link.interest())));
        wait_for(&mut fds, Some(Duration::from_secs(1)))?;
        if !fds[0].revents().is_empty() {
            let link = accept(listener).and_then(|socket| Link::new(socket, VERSION));
            supervisors.extend(link.map(|link| Kept { link, entry: None }));
        }
        supervisors.retain_mut(|kept| kept.answer(&gateway, &listens).is_ok());
        let is_kept = supervisors.iter().any(|kept| kept.entry.is_some());
        if is_kept && listens.is_err() {
            break;
        }
        if is_kept || !gateway.feeds().is_empty() {
            needed = Instant::now();
        }
    }
    Ok(())
}
