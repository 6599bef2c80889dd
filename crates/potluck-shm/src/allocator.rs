//! Keeps track of which regions of an arena are in use.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use range_alloc::RangeAllocator;

use crate::Region;
use crate::unused::UnusedPages;

/// Regions and columns start on a cache line, which suits every dtype.
pub(crate) const ALIGNMENT: u64 = 64;
const ADDRESSES: u64 = 1 << 46;
/// Far above any real block, and low enough that one peer cannot take all the addresses.
const MAX_REGION_BYTES: u64 = 1 << 38;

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

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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

    /// See [`OwnedArena::share`](crate::OwnedArena::share).
    pub(crate) fn share(&self, region: Region) -> Allocation {
        lock(&self.0).shared.insert(region.offset);
        Allocation { region, allocator: self.clone() }
    }

    /// Calls `release` with some of the ranges that have been free for a few seconds, and returns
    /// the time until there may be more.
    pub(crate) fn release_unused(&self, now: Instant, release: impl FnMut(Range<u64>)) -> Duration {
        // The lock is held throughout, so that no region is handed out of a range that is going.
        let Usage { free, unused, .. } = &mut *lock(&self.0);
        unused.release(now, free.allocated_ranges(), release)
    }

    /// Calls `release` with every range that is free.
    pub(crate) fn release_free(&self, release: impl Fn(Range<u64>)) {
        let usage = lock(&self.0);
        let mut start = 0;
        for used in usage.free.allocated_ranges().chain(std::iter::once(ADDRESSES..ADDRESSES)) {
            release(start..used.start);
            start = used.end;
        }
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
        // If the region was trimmed to nothing, its offset may belong to another allocation by now.
        if self.region.len > 0 && !lock(&self.allocator.0).shared.remove(&self.region.offset) {
            self.trim(0);
        }
    }
}
