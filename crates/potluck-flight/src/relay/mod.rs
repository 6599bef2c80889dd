//! The process that stands in for a remote hub. Trainers and workers speak to it as to any hub.

mod junction;

use std::time::Instant;

use potluck_core::{Error, Result};
use potluck_hub::client::BEAT;
use potluck_hub::protocol::{ToHub, ToTrainer, VERSION};
use potluck_hub::server::LINGER;
use potluck_link::{Link, SocketClaim, accept, wait_for};
use potluck_shm::Uninherited;
use rustix::event::{PollFd, PollFlags};

use self::junction::Junction;
use crate::dial::{self, Network};
use crate::{Endpoint, Listing};

/// Calls the endpoint whenever a trainer comes and there is no tunnel. Trainers do the retrying.
pub fn serve(
    claim: &SocketClaim,
    listener: &Uninherited,
    endpoint: &Endpoint,
    feed: &Listing,
) -> Result<()> {
    let mut needed = Instant::now();
    while claim.is_held() && needed.elapsed() < LINGER {
        if !has_caller(listener, Some(LINGER / 2))? {
            continue;
        }
        let network = Network::start()?;
        match dial::open(&network, endpoint, feed) {
            // Each tunnel gets new memory: a stopped process may still be using the old.
            Ok(tunnel) => {
                if Junction::new(tunnel).run(claim, listener).is_ok() {
                    break;
                }
            }
            Err(error) => {
                while has_caller(listener, None)? {
                    let _ = refuse(listener, &error);
                }
            }
        }
        needed = Instant::now();
    }
    Ok(())
}

fn has_caller(listener: &Uninherited, patience: Option<std::time::Duration>) -> Result<bool> {
    let mut fds = [PollFd::new(listener, PollFlags::IN)];
    wait_for(&mut fds, Some(patience.unwrap_or_default()))?;
    Ok(!fds[0].revents().is_empty())
}

fn refuse(listener: &Uninherited, error: &Error) -> Result<()> {
    let mut link = Link::new(accept(listener)?, VERSION)?;
    // Closing on an unread message would reset the connection, and the reason could be lost.
    link.receive::<ToHub>(Some(BEAT))?;
    link.queue(&ToTrainer::Refused(error.clone()))?;
    link.flush()
}
