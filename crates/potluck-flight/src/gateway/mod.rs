//! The process that listens on an endpoint, for all the feeds that name it.

mod arrow;
mod columns;
mod connection;
mod mirror;
mod probation;
mod reader;
mod service;
mod state;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Listener, Peers, Token};

use self::state::Gateway;
use crate::dial::Network;
use crate::wire::VERSION;
use crate::{Endpoint, Listing};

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
