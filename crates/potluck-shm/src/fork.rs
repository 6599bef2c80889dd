//! Descriptors that a forked child does not keep.
//!
//! A child that kept them would hold sockets open, locks taken and shared memory
//! alive after its parent died. The child must never drop an inherited
//! [`Uninherited`]: its number may have been reused by then.

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
/// Changes only while its process has one thread, so relaxed access is enough.
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> =
        const { RefCell::new(None) };
}

fn lock() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(lock()));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Some(mut open) = HELD_OVER_FORK.take() {
        for fd in open.drain(..) {
            // SAFETY: the list was locked over the fork, so each entry is open, and its
            // owner is never used or dropped in the child (the module's contract).
            unsafe { libc::close(fd) };
        }
    }
}

pub(crate) fn watch_forks() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions of a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

/// A number that is different in a forked child. Unlike the process id, it costs no system call.
pub fn generation() -> u32 {
    watch_forks();
    GENERATION.load(Ordering::Relaxed)
}

/// Runs `open` while no thread can fork, so that no child sees a descriptor between
/// its creation and its adoption. `open` must not block, nor drop an [`Uninherited`].
pub fn no_fork<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Uninherited) -> T) -> T {
    watch_forks();
    let mut list = lock();
    open(&mut |fd| {
        list.push(fd.as_raw_fd());
        Uninherited(Some(fd))
    })
}

/// An owned descriptor that is closed in every forked child.
#[derive(Debug)]
pub struct Uninherited(Option<OwnedFd>);

impl Uninherited {
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        no_fork(|adopt| open().map(adopt))
    }

    pub fn duplicate(fd: impl AsFd) -> std::io::Result<Self> {
        Self::open(|| fd.as_fd().try_clone_to_owned())
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("only drop takes the descriptor").as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let mut list = lock();
        if let Some(fd) = self.0.take() {
            list.retain(|open| *open != fd.as_raw_fd());
        }
    }
}
