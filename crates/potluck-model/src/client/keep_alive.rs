//! Keeps a model loaded for a process that does not call it itself.
//!
//! A trainer's workers may be its only callers, and they end with each epoch.

use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Address, Link, socket_pair, wait_for};
use potluck_shm::{Uninherited, spawn};
use rustix::event::{PollFd, PollFlags};

use crate::protocol::Request;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// Until dropped, counts as a user of whichever process serves the model. It starts none.
pub struct KeepAlive {
    _closed_on_drop: Uninherited,
}

impl KeepAlive {
    pub fn new(address: Address) -> Result<Self> {
        let (ours, dropped) = socket_pair()?;
        spawn("potluck-keep", move || {
            loop {
                let link = connect(&address);
                let mut fds = vec![PollFd::new(&dropped, PollFlags::IN)];
                fds.extend(link.as_ref().map(|link| PollFd::new(link, PollFlags::RDHUP)));
                let _ = wait_for(&mut fds, link.is_none().then_some(LOOK_INTERVAL));
                // The pause keeps this from spinning on a server that turns it away.
                let _ = wait_for(&mut fds[..1], Some(LOOK_INTERVAL / 10));
                if !fds[0].revents().is_empty() {
                    return;
                }
            }
        })?;
        Ok(Self { _closed_on_drop: ours })
    }
}

fn connect(address: &Address) -> Option<Link> {
    let mut link = address.connect().ok()??.link;
    link.introduce(&Request::KeepAlive, &[]).and_then(|()| link.flush()).ok()?;
    Some(link)
}
