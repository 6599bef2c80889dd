//! Waits on many descriptors, at a cost that does not grow with their number.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use potluck_core::Result;
use potluck_link::wait_for;
use potluck_shm::{Doing, Uninherited};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::work::PeerId;

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Listener,
    Socket(PeerId),
    Process(PeerId),
}

impl Source {
    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Listener => u64::MAX,
            Self::Socket(id) => 2 * id,
            Self::Process(id) => 2 * id + 1,
        })
    }

    fn decode(data: EventData) -> Self {
        match data.u64() {
            u64::MAX => Self::Listener,
            token if token % 2 == 0 => Self::Socket(token / 2),
            token => Self::Process(token / 2),
        }
    }
}

pub struct Watch(Uninherited);

impl Watch {
    pub fn new() -> Result<Self> {
        Uninherited::open(|| epoll::create(CreateFlags::CLOEXEC)).map(Self).doing("watch sockets")
    }

    pub fn add(&self, fd: impl AsFd, source: Source, flags: EventFlags) -> Result<()> {
        epoll::add(&self.0, fd, source.encode(), flags).doing("watch a socket")
    }

    pub fn change(&self, fd: impl AsFd, source: Source, flags: EventFlags) -> Result<()> {
        epoll::modify(&self.0, fd, source.encode(), flags).doing("watch a socket")
    }

    /// Closing is not enough while another process has a copy of the descriptor.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// May return early with nothing.
    pub fn wait(&self, timeout: Duration) -> Result<Vec<Source>> {
        // epoll counts in milliseconds, which is too coarse for a batch timeout.
        let whole = Duration::from_millis(timeout.as_millis().min(60_000) as u64);
        if whole.is_zero() && !timeout.is_zero() {
            wait_for(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(timeout))?;
        }
        let mut events = [MaybeUninit::uninit(); 128];
        match epoll::wait(&self.0, &mut events, Timespec::try_from(whole).ok().as_ref()) {
            Ok((ready, _)) => Ok(ready.iter().map(|event| Source::decode(event.data)).collect()),
            Err(Errno::INTR) => Ok(Vec::new()),
            Err(cause) => Err(cause).doing("wait on sockets"),
        }
    }
}
