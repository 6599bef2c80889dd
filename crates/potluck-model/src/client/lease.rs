//! Keeps a model loaded for a process that does not call it itself.
//!
//! A trainer's workers may be its only callers, and they end with each epoch.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Address, Link, Process, RuntimeDir, socket_pair, wait_for};
use potluck_shm::{Doing, Uninherited};
use rustix::event::{PollFd, PollFlags};

use super::Model;
use crate::protocol::{Request, VERSION};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// Until dropped, counts as a user of whichever process serves the model. It starts none.
pub struct Lease {
    _closed_on_drop: Uninherited,
}

impl Lease {
    pub fn new(model: &Model) -> Result<Self> {
        let (ours, dropped) = socket_pair()?;
        let (directory, address) = (model.directory.clone(), model.address());
        let keep = move || {
            loop {
                let link = hold(&directory, &address).ok().flatten();
                let mut fds = vec![PollFd::new(&dropped, PollFlags::IN)];
                fds.extend(link.as_ref().map(|link| PollFd::new(link, PollFlags::RDHUP)));
                let _ = wait_for(&mut fds, link.is_none().then_some(LOOK_INTERVAL));
                // The pause keeps this from spinning on a server that turns it away.
                let _ = wait_for(&mut fds[..1], Some(LOOK_INTERVAL / 10));
                if !fds[0].revents().is_empty() {
                    return;
                }
            }
        };
        std::thread::Builder::new()
            .name("potluck-lease".into())
            .spawn(keep)
            .doing("start a thread")?;
        Ok(Self { _closed_on_drop: ours })
    }
}

fn hold(directory: &Path, address: &Address) -> Result<Option<Link>> {
    let Some(connection) = RuntimeDir::at(directory, false)?.connect(address)? else {
        return Ok(None);
    };
    let mut link = Link::new(connection.socket, VERSION)?;
    link.queue_with(&Request::Hold, &[Process::current()?.as_fd()])?;
    link.flush()?;
    Ok(Some(link))
}
