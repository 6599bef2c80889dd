//! The bytes of one stored entry, in memory that belongs to its reader.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{Mmap, MmapMut, MmapOptions};

use crate::entry::ALIGNMENT;

/// A smaller entry is read faster than it is mapped and unmapped.
const MIN_MAPPED_BYTES: usize = 256 << 10;
/// A process may have 65,530 mappings, and needs some for other things.
const MAX_MAPPINGS: usize = 16_384;
/// The page tables for this much take 32 MiB in each process.
const MAX_VIEWED_BYTES: usize = 16 << 30;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static VIEWED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The reader may write to it unless it is a view. An address in it is aligned as the same byte is in the pack.
#[derive(Debug)]
pub struct EntryMemory(Kind);

#[derive(Debug)]
enum Kind {
    Read {
        buffer: Vec<u8>,
        padding: usize,
    },
    /// Its pages are the page cache's, which all processes share, until they are written to.
    Mapped(MmapMut),
    /// A part of a mapping of the whole pack, which must not be written to.
    Viewed(Arc<PackView>, Range<usize>),
}

/// A read-only mapping of a pack. It lasts, so a later hit has no page to map.
#[derive(Debug)]
pub struct PackView(Mmap);

impl PackView {
    /// Returns `None` if this process has mapped so much that its page tables would be large.
    #[allow(unsafe_code)]
    pub fn of(pack: &File, length: u64) -> Option<Self> {
        if VIEWED_BYTES.load(Relaxed) + length as usize > MAX_VIEWED_BYTES {
            return None;
        }
        // SAFETY: only published entries are read through it, which stay as `EntryMemory::map` says.
        let map = unsafe { MmapOptions::new().len(length as usize).map(pack) }.ok()?;
        VIEWED_BYTES.fetch_add(map.len(), Relaxed);
        Some(Self(map))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PackView {
    fn drop(&mut self) {
        VIEWED_BYTES.fetch_sub(self.0.len(), Relaxed);
    }
}

impl EntryMemory {
    pub(crate) fn view(pack: Arc<PackView>, (start, size): (u64, usize)) -> Self {
        Self(Kind::Viewed(pack, start as usize..start as usize + size))
    }

    /// `known` are the bytes from `start` on that have been read already.
    pub(crate) fn load(
        pack: &File,
        (start, size): (u64, usize),
        known: &[u8],
        may_map: bool,
    ) -> io::Result<Self> {
        if may_map && size >= MIN_MAPPED_BYTES && MAPPINGS.load(Relaxed) < MAX_MAPPINGS {
            return Self::map(pack, start, size);
        }
        let mut buffer = Vec::<u8>::new();
        buffer.try_reserve_exact(size + ALIGNMENT as usize)?;
        let padding = (start as usize).wrapping_sub(buffer.as_ptr().addr()) % ALIGNMENT as usize;
        buffer.resize(padding, 0);
        buffer.extend(&known[..known.len().min(size)]);
        let filled = buffer.len();
        buffer.resize(padding + size, 0);
        pack.read_exact_at(&mut buffer[filled..], start + (filled - padding) as u64)?;
        Ok(Self(Kind::Read { buffer, padding }))
    }

    #[allow(unsafe_code)]
    fn map(pack: &File, start: u64, size: usize) -> io::Result<Self> {
        // SAFETY: the range lies in the file, and the store never changes or cuts off published
        // bytes. Deleting the file leaves them in place, and no other user can open it.
        let map = unsafe { MmapOptions::new().offset(start).len(size).map_copy(pack) }?;
        MAPPINGS.fetch_add(1, Relaxed);
        Ok(Self(Kind::Mapped(map)))
    }

    pub fn is_mapped(&self) -> bool {
        !matches!(self.0, Kind::Read { .. })
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.0 {
            Kind::Read { buffer, padding } => &buffer[*padding..],
            Kind::Mapped(map) => map,
            Kind::Viewed(pack, range) => &pack.0[range.clone()],
        }
    }

    /// Returns `None` for a view.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.0 {
            Kind::Read { buffer, padding } => Some(&mut buffer[*padding..]),
            Kind::Mapped(map) => Some(map),
            Kind::Viewed(..) => None,
        }
    }
}

impl Drop for EntryMemory {
    fn drop(&mut self) {
        if matches!(self.0, Kind::Mapped(_)) {
            MAPPINGS.fetch_sub(1, Relaxed);
        }
    }
}
