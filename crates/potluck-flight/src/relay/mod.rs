//! The process that acts for a remote hub. Trainers and workers speak to it as to any hub.

mod connection;

use std::time::Duration;

use potluck_core::Result;
use potluck_hub::protocol::{ToHub, ToTrainer, VERSION};
use potluck_link::{Listener, Peers};

use crate::dial::{self, Network};
use crate::{Endpoint, Listing};

/// Calls the endpoint whenever a trainer comes and there is no tunnel. Trainers do the retrying.
pub fn serve(listener: Listener, endpoint: &Endpoint, feed: &Listing) -> Result<()> {
    let _span = tracing::error_span!("relay", feed = feed.name).entered();
    let mut peers = Peers::new(VERSION, Some(listener))?;
    loop {
        peers.wait(Duration::MAX)?;
        if peers.should_exit(!peers.is_empty()) {
            return Ok(());
        } else if peers.is_empty() {
            continue;
        }
        let network = Network::start()?;
        match dial::open(&network, endpoint, feed) {
            // Each tunnel gets new memory: a stopped process may still be using the old.
            Ok(tunnel) => {
                let Err(error) = connection::serve(&mut peers, tunnel) else { return Ok(()) };
                tracing::warn!(cause = ?error.message, "lost the gateway");
                peers.ids().into_iter().for_each(|id| peers.remove(id));
            }
            Err(error) => {
                tracing::warn!(cause = ?error.message, "cannot reach the gateway");
                peers.wait(Duration::ZERO)?;
                // A peer is refused only once its first message has been read. Closing a socket
                // with unread bytes resets the connection, and the peer might not get the reason.
                while let Some((id, _)) = peers.pop::<ToHub>() {
                    peers.send(id, |link| link.queue(&ToTrainer::Refused(error.clone())));
                    peers.remove(id);
                }
            }
        }
    }
}
