//! The bytes of one stored entry, in memory that belongs to its reader.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{Advice, MmapMut, MmapOptions};

use crate::entry::ALIGNMENT;

/// A smaller entry is read faster than it is mapped and unmapped.
const MIN_MAPPED_BYTES: usize = 256 << 10;
/// A process may have 65,530 mappings, and needs some for other things.
const MAX_MAPPINGS: usize = 16_384;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// The reader may write to it. An address in it is aligned as the same byte is in the pack.
#[derive(Debug)]
pub struct EntryMemory(Kind);

#[derive(Debug)]
enum Kind {
    Read { buffer: Vec<u8>, padding: usize },
    /// Its pages are the page cache's, which all processes share, until they are written to.
    Mapped(MmapMut),
}

impl EntryMemory {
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
        matches!(self.0, Kind::Mapped(_))
    }

    /// Brings every page in. A disk's error is then an error here, and not a signal later.
    pub(crate) fn populate(&self) -> io::Result<()> {
        let Kind::Mapped(map) = &self.0 else { return Ok(()) };
        map.advise(Advice::PopulateRead).or_else(|error| match error.kind() {
            // Linux has this from 5.14 on.
            io::ErrorKind::InvalidInput => Ok(()),
            _ => Err(error),
        })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Kind::Read { buffer, padding } => &mut buffer[*padding..],
            Kind::Mapped(map) => map,
        }
    }
}

impl Drop for EntryMemory {
    fn drop(&mut self) {
        if self.is_mapped() {
            MAPPINGS.fetch_sub(1, Relaxed);
        }
    }
}
