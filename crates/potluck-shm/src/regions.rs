use range_alloc::RangeAllocator;
use serde::{Deserialize, Serialize};

/// Regions and columns start on a cache line, which suits every dtype.
pub(crate) const ALIGNMENT: u64 = 64;
const ADDRESSES: u64 = 1 << 46;

/// A range of an arena, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Region {
    pub offset: u64,
    pub len: u64,
}

/// Decides which parts of an arena are in use. It touches no memory.
///
/// The best fit wins, so freed pages are reused before fresh ones, which are about
/// fifteen times slower to fill.
#[derive(Debug)]
pub struct Regions {
    free: RangeAllocator<u64>,
    extent: u64,
    in_use: u64,
}

impl Default for Regions {
    fn default() -> Self {
        Self { free: RangeAllocator::new(0..ADDRESSES), extent: 0, in_use: 0 }
    }
}

impl Regions {
    /// Returns a region of at least `len` bytes, or `None` if no address space is that large.
    pub fn allocate(&mut self, len: u64) -> Option<Region> {
        let len = (len <= ADDRESSES).then(|| len.max(1).next_multiple_of(ALIGNMENT))?;
        let range = self.free.allocate_range(len).ok()?;
        self.extent = self.extent.max(range.end);
        self.in_use += len;
        Some(Region { offset: range.start, len })
    }

    /// Frees a region that `allocate` or `trim` returned.
    pub fn free(&mut self, region: Region) {
        if region.len > 0 {
            self.free.free_range(region.offset..region.offset + region.len);
            self.in_use -= region.len;
        }
    }

    /// Frees all but the first `used` bytes of a region, and returns what is left.
    pub fn trim(&mut self, region: Region, used: u64) -> Region {
        let len = used.min(region.len).next_multiple_of(ALIGNMENT);
        self.free(Region { offset: region.offset + len, len: region.len - len });
        Region { len, ..region }
    }

    /// How long the arena must be to hold every region handed out so far.
    pub fn extent(&self) -> u64 {
        self.extent
    }

    pub fn in_use(&self) -> u64 {
        self.in_use
    }
}
