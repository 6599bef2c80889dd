//! Waits for descriptors.

use std::time::Duration;

use potluck_core::Result;
use potluck_shm::Doing;
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;

/// Waits until one of `fds` is ready, a signal arrives or `timeout` passes.
pub fn wait_for(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause).doing("wait on a socket"),
    }
}
