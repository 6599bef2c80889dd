//! Who has which part of an arena.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use range_alloc::RangeAllocator;
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use crate::unused::UnusedPages;
use crate::{Arena, Uninherited, View, handover};

/// Regions and columns start on a cache line, which suits every dtype.
pub(crate) const ALIGNMENT: u64 = 64;
const ADDRESSES: u64 = 1 << 46;
/// Far above any real block, and low enough that one peer cannot take all the addresses.
const MAX_REGION_BYTES: u64 = 1 << 38;

/// A range of an arena, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Region {
    pub offset: u64,
    pub len: u64,
}

/// Hands out regions. It touches no memory, so a state machine can use it in a simulation.
///
/// The best fit wins, so freed pages are reused before fresh ones, which are about
/// fifteen times slower to fill.
#[derive(Clone, Debug)]
pub struct Allocator(Arc<Mutex<Usage>>);

#[derive(Debug)]
struct Usage {
    free: RangeAllocator<u64>,
    extent: u64,
    in_use: u64,
    unused: UnusedPages,
    /// The offsets of the regions that two allocations hold. The second to be dropped frees it.
    shared: BTreeSet<u64>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Default for Allocator {
    fn default() -> Self {
        let free = RangeAllocator::new(0..ADDRESSES);
        let (unused, shared) = Default::default();
        Self(Arc::new(Usage { free, extent: 0, in_use: 0, unused, shared }.into()))
    }
}

impl Allocator {
    /// Returns a region of at least `bytes`.
    pub fn allocate(&self, bytes: u64) -> Result<Allocation> {
        let mut usage = lock(&self.0);
        let len = (bytes <= MAX_REGION_BYTES).then(|| bytes.max(1).next_multiple_of(ALIGNMENT));
        let range = len.and_then(|len| usage.free.allocate_range(len).ok());
        let range = range.ok_or_else(|| Error::invalid(format!("no room for {bytes} bytes")))?;
        let region = Region { offset: range.start, len: range.end - range.start };
        usage.extent = usage.extent.max(range.end);
        usage.in_use += region.len;
        usage.unused.allocated(range);
        Ok(Allocation { region, allocator: self.clone() })
    }

    /// How long the arena must be to hold every region handed out so far.
    pub fn extent(&self) -> u64 {
        lock(&self.0).extent
    }

    pub fn in_use(&self) -> u64 {
        lock(&self.0).in_use
    }
}

/// A region that is freed when this is dropped.
#[derive(Debug)]
pub struct Allocation {
    pub region: Region,
    allocator: Allocator,
}

impl Allocation {
    /// Frees all but the first `used` bytes.
    pub fn trim(&mut self, used: u64) {
        let Region { offset, len } = self.region;
        self.region.len = used.min(len).next_multiple_of(ALIGNMENT);
        if self.region.len < len {
            let mut usage = lock(&self.allocator.0);
            usage.free.free_range(offset + self.region.len..offset + len);
            usage.in_use -= len - self.region.len;
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A region that was trimmed to nothing has an offset that may be another's by now.
        if self.region.len > 0 && !lock(&self.allocator.0).shared.remove(&self.region.offset) {
            self.trim(0);
        }
    }
}

/// An arena that this process created and hands out. Its clones are the same arena.
#[derive(Clone, Debug)]
pub struct OwnedArena {
    file: Arc<Uninherited>,
    arena: Arc<Mutex<Arena>>,
    allocator: Allocator,
}

impl OwnedArena {
    /// Creates the memory behind the regions of `allocator`.
    pub fn new(allocator: Allocator) -> Result<Self> {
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
        // The lock is held throughout, so that no region is handed out of a range that is going.
        let Usage { free, unused, .. } = &mut *lock(&self.allocator.0);
        unused.release(now, free.allocated_ranges(), |range| self.release(range))
    }

    fn release(&self, range: Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails the pages stay, and are reused as before.
        let _ = rustix::fs::fallocate(&*self.file, flags, range.start, range.end - range.start);
    }

    /// Call this when the server has ended. A batch that was handed over may live on, and its
    /// mapping would keep all the arena's pages.
    pub fn close(&self) {
        handover::leave(self);
        let usage = lock(&self.allocator.0);
        let mut start = 0;
        for used in usage.free.allocated_ranges().chain(std::iter::once(ADDRESSES..ADDRESSES)) {
            self.release(start..used.start);
            start = used.end;
        }
    }

    /// A second hold on a region that is allocated, and will not be trimmed any more.
    pub fn share(&self, region: Region) -> Allocation {
        lock(&self.allocator.0).shared.insert(region.offset);
        Allocation { region, allocator: self.allocator.clone() }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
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
