//! A handle on one process, on any kernel and across PID namespaces.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::wait_for;

/// How often a wait looks at a process that cannot be polled.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// Says when a process has ended. Its descriptor may be sent to another process.
///
/// Unlike end-of-file on a socket, that does not depend on who inherited what. Unlike a process
/// id, it cannot come to mean another process, here or in another PID namespace.
#[derive(Debug)]
pub struct Process {
    /// A pidfd, or where the kernel gives none, the process's directory in `/proc`.
    handle: Uninherited,
    is_pidfd: bool,
}

impl Process {
    /// `Unavailable` if the process no longer exists.
    pub fn open(pid: u32) -> Result<Self> {
        let gone = || Error::unavailable(format!("process {pid} has ended"));
        let id = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(gone)?;
        let open = || match rustix::process::pidfd_open(id, PidfdFlags::empty()) {
            // Linux before 5.3 lacks the call, and the filters of some containers forbid it.
            Err(Errno::NOSYS | Errno::PERM) if proc_has_our_ids() => {
                let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
                rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty())
            }
            opened => opened,
        };
        match Uninherited::open(open) {
            Err(Errno::SRCH | Errno::NOENT) => Err(gone()),
            Err(Errno::NOSYS | Errno::PERM) => Err(Error::internal(
                "Potluck could not watch a process: the kernel gives no pidfd, and /proc is that \
                 of another PID namespace. Mount /proc in the container",
            )),
            opened => opened.map(Self::from).doing("watch a process"),
        }
    }

    pub fn current() -> Result<Self> {
        Self::open(std::process::id())
    }

    /// What becomes ready when the process ends. If that is `None`, the caller must ask
    /// [`has_ended`](Self::has_ended) from time to time.
    pub fn poll(&self) -> Option<PollFd<'_>> {
        self.is_pidfd.then(|| PollFd::new(&self.handle, PollFlags::IN))
    }

    /// Waits for the process to end, and says whether it has.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        if let Some(fd) = self.poll() {
            let mut fds = [fd];
            return wait_for(&mut fds, timeout).is_ok() && !fds[0].revents().is_empty();
        }
        let began = Instant::now();
        while !self.is_dead_in_proc() {
            if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return false;
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
        true
    }

    /// Whether the process has ended already.
    pub fn has_ended(&self) -> bool {
        self.wait(Some(Duration::ZERO))
    }

    /// Kills the process, stopped or not, unless it is gone or in another container.
    pub fn kill(&self) {
        let sent = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
        if matches!(sent, Err(Errno::NOSYS | Errno::PERM))
            && let Some(pid) = self.id_in_our_namespace()
        {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
    }

    /// The first thread is a zombie as soon as it exits, while the others may still be writing.
    fn is_dead_in_proc(&self) -> bool {
        match self.status() {
            Ok(status) => {
                field(&status, "State:").starts_with(['Z', 'X'])
                    && matches!(field(&status, "Threads:"), "0" | "1")
            }
            Err(cause) => matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::SRCH)),
        }
    }

    fn id_in_our_namespace(&self) -> Option<Pid> {
        let theirs = rustix::fs::statat(&self.handle, "ns/pid", AtFlags::empty()).ok()?;
        let ours = rustix::fs::stat("/proc/self/ns/pid").ok()?;
        let status = self.status().ok().filter(|_| theirs.st_ino == ours.st_ino)?;
        // The last id is the one in the process's own namespace.
        Pid::from_raw(field(&status, "NSpid:").split_whitespace().last()?.parse().ok()?)
    }

    fn status(&self) -> std::io::Result<String> {
        let file = rustix::fs::openat(&self.handle, "status", OFlags::CLOEXEC, Mode::empty())?;
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut File::from(file), &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim()
}

/// A container may show the `/proc` of its host, where an id means another process.
fn proc_has_our_ids() -> bool {
    let own = std::process::id().to_string();
    std::fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&own))
}

impl From<Uninherited> for Process {
    fn from(handle: Uninherited) -> Self {
        let kind = rustix::fs::fstat(&handle).map(|stat| FileType::from_raw_mode(stat.st_mode));
        Self { handle, is_pidfd: kind != Ok(FileType::Directory) }
    }
}

/// The descriptor to send. To wait on it, use [`Process::poll`].
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}
