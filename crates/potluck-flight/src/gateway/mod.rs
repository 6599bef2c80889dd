//! The process that listens on an endpoint, for all the feeds that name it.

mod admission;
mod arrow;
mod columns;
mod connection;
mod mirror;
mod reader;
mod service;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use potluck_core::Result;
use potluck_hub::client::Sharing;
use potluck_hub::protocol::Profile;
use potluck_link::{Listener, Peers, RuntimeDir, Token};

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
        let live = feeds.iter().filter_map(Weak::upgrade);
        let mut sorted: Vec<_> = live.map(Arc::unwrap_or_clone).collect();
        sorted.sort();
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
            job: rand::random(),
            profile: Profile::default(),
        }
    }
}

/// Runs until no [`GatewaySupervisor`](crate::GatewaySupervisor) of this host is connected, and
/// no trainer of another host uses it.
pub fn serve(listener: Listener, endpoint: Endpoint, hub_command: Vec<OsString>) -> Result<()> {
    let token = Token::from_env()?;
    let gateway = Arc::new(Gateway { endpoint, token, hub_command, feeds: Mutex::default() });
    let network = Network::start()?;
    let listens = service::listen(&network, &gateway);

    let mut peers = Peers::new(VERSION, Some(listener))?;
    let mut listings = HashMap::new();
    while !peers.should_exit(peers.any_identified() || !gateway.feeds().is_empty()) {
        peers.wait(Duration::MAX)?;
        while let Some((id, message)) = peers.pop::<Option<Listing>>() {
            let answered = message.and_then(|feed| {
                if peers.is_identified(id) {
                    return peers.link(id)?.queue(&listens);
                }
                peers.identify(id)?;
                listings.insert(id, feed.map(|feed| gateway.list(feed)));
                peers.link(id)?.introduce(&listens, &[])
            });
            if answered.is_err() {
                peers.remove(id);
                listings.remove(&id);
            }
        }
        if peers.any_identified() && listens.is_err() {
            peers.flush();
            return listens;
        }
    }
    Ok(())
}
