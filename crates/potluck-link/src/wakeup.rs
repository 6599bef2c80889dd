use potluck_core::Result;
use potluck_shm::{Doing, Uninherited};
use rustix::event::{EventfdFlags, PollFd, PollFlags};

/// Wakes a thread that waits in `poll`.
#[derive(Debug)]
pub struct Wakeup(Uninherited);

impl Wakeup {
    /// A wakeup that has not been notified.
    pub fn new() -> Result<Self> {
        let open = || rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Uninherited::open(open).map(Self).doing("create an event descriptor")
    }

    /// Makes it ready until it is reset.
    pub fn notify(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Call this before looking for news, or a notification may be lost.
    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// What to wait on.
    pub fn poll(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}
