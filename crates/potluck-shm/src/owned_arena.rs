//! The side of an arena that the process which created it has.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use potluck_core::Result;
use rustix::fs::FallocateFlags;

use crate::allocator::lock;
use crate::{Allocation, Allocator, Arena, Region, Uninherited, View, handover};

/// An arena that this process created and hands out. Its clones are the same arena.
#[derive(Clone, Debug)]
pub struct OwnedArena {
    pub(crate) file: Arc<Uninherited>,
    arena: Arc<Mutex<Arena>>,
    allocator: Allocator,
}

impl OwnedArena {
    /// Creates the memory behind the regions of `allocator`.
    pub fn new(allocator: Allocator) -> Result<Self> {
        handover::watch_forks();
        let arena = Arena::create()?;
        Ok(Self { file: arena.file.clone(), arena: Arc::new(arena.into()), allocator })
    }

    pub fn allocator(&self) -> Allocator {
        self.allocator.clone()
    }

    pub fn allocate(&self, bytes: u64) -> Result<Allocation> {
        let allocation = self.allocator.allocate(bytes)?;
        self.grow().map(|()| allocation)
    }

    /// Allocates exactly `len` bytes that this process is about to write, and maps them.
    pub fn allocate_mapped(&self, len: u64) -> Result<(Allocation, View)> {
        let allocation = self.allocate(len)?;
        let view = self.view(Region { len, ..allocation.region })?;
        view.prepare_for_writing();
        Ok((allocation, view))
    }

    /// Makes room for the regions that were taken from the allocator directly.
    pub fn grow(&self) -> Result<()> {
        lock(&self.arena).grow(self.allocator.extent())
    }

    /// Returns to the system some of the pages that have been free for a few seconds. Call it in
    /// every round of an event loop, and again within the time that it returns.
    pub fn release_unused(&self, now: Instant) -> Duration {
        self.allocator.release_unused(now, |range| self.release(range))
    }

    fn release(&self, range: Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails the pages stay, and are reused as before.
        let _ = rustix::fs::fallocate(&*self.file, flags, range.start, range.end - range.start);
    }

    /// Call this when the server has ended. A batch that was handed over may live on, and its
    /// mapping would keep all the arena's pages.
    pub fn close(&self) {
        handover::leave(&self.file);
        self.allocator.release_free(|range| self.release(range));
    }

    /// A second hold on a region that is allocated, and will not be trimmed any more.
    pub fn share(&self, region: Region) -> Allocation {
        self.allocator.share(region)
    }

    pub fn view(&self, region: Region) -> Result<View> {
        lock(&self.arena).view(region)
    }
}

impl AsFd for OwnedArena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
