use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::wait_for;

/// A handle on one process (a pidfd). It becomes readable when the process has ended.
///
/// Unlike end-of-file on a socket, that does not depend on who inherited what; unlike a
/// process id, it cannot come to mean another process, and it crosses PID namespaces.
#[derive(Debug)]
pub struct Process(Uninherited);

impl Process {
    /// `Unavailable` if the process no longer exists.
    pub fn open(pid: u32) -> Result<Self> {
        let gone = || Error::unavailable(format!("process {pid} has ended"));
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(gone)?;
        match Uninherited::open(|| rustix::process::pidfd_open(pid, PidfdFlags::empty())) {
            Err(Errno::SRCH) => Err(gone()),
            opened => opened.map(Self).doing("watch a process (pidfd_open, Linux 5.3)"),
        }
    }

    pub fn current() -> Result<Self> {
        Self::open(std::process::id())
    }

    /// Waits for the process to end, and says whether it has.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        wait_for(&mut fds, timeout).is_ok() && !fds[0].revents().is_empty()
    }

    /// Whether the process has ended already.
    pub fn has_ended(&self) -> bool {
        self.wait(Some(Duration::ZERO))
    }

    /// Kills the process, stopped or not, if it is still there.
    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl From<Uninherited> for Process {
    fn from(pidfd: Uninherited) -> Self {
        Self(pidfd)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
