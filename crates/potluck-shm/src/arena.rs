//! Anonymous shared memory. Its length never shrinks, but unused pages may be taken out of it.
//!
//! No Rust reference ever points into it: a faulty peer may write at any time, and
//! then the worst outcome must be wrong bytes.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fixedbitset::FixedBitSet;
use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions};
use potluck_core::{Error, Result};
use rustix::fs::{MemfdFlags, SealFlags};

use crate::bulk::copy_cold_part;
use crate::{Doing, Region, Uninherited, copy_part};

const SMALLEST_MAPPING: u64 = 16 << 20;
/// Pages are mapped ahead in chunks of this size.
const CHUNK: usize = 256 << 10;

#[derive(Debug)]
struct Mapping {
    raw: MmapRaw,
    /// The chunks that were mapped ahead. Asking for one again would walk all its pages.
    prepared: Mutex<FixedBitSet>,
}

#[derive(Debug)]
pub struct Arena {
    pub(crate) file: Arc<Uninherited>,
    /// The file is at least this long.
    len: u64,
    mapping: Option<Arc<Mapping>>,
}

impl Arena {
    pub fn create() -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Uninherited::open(|| rustix::fs::memfd_create("potluck", flags))
            .doing("create shared memory")?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).doing("seal shared memory")?;
        Self::attach(file)
    }

    /// Uses an arena that another process created.
    pub fn attach(file: Uninherited) -> Result<Self> {
        // A file that shrank under a mapping would crash its readers.
        let seals = rustix::fs::fcntl_get_seals(&file).doing("attach shared memory")?;
        if !seals.contains(SealFlags::SHRINK) {
            return Err(Error::internal("the shared memory is not sealed against shrinking"));
        }
        Ok(Self { file: file.into(), len: 0, mapping: None })
    }

    /// Makes the arena at least `len` long. Pages cost nothing until they are written.
    pub fn grow(&mut self, len: u64) -> Result<()> {
        if len > self.len {
            rustix::fs::ftruncate(&self.file, len)
                .doing(&format!("grow shared memory to {len} bytes"))?;
            self.len = len;
        }
        Ok(())
    }

    /// Maps a region, after checking that it lies within the arena.
    pub fn view(&mut self, region: Region) -> Result<View> {
        let end = region.offset.saturating_add(region.len);
        if end > self.len {
            let stat = rustix::fs::fstat(&self.file).doing("measure shared memory")?;
            self.len = stat.st_size.unsigned_abs();
        }
        if end > self.len {
            return Err(Error::internal(format!("{region:?} is outside the shared memory")));
        }
        let mapping = match &self.mapping {
            Some(mapping) if end <= mapping.raw.len() as u64 => mapping.clone(),
            _ => self.remap()?,
        };
        Ok(View { mapping, offset: region.offset as usize, len: region.len as usize })
    }

    /// A new mapping starts without page tables, so its size doubles to keep that rare.
    fn remap(&mut self) -> Result<Arc<Mapping>> {
        let len = self.len.max(SMALLEST_MAPPING).next_power_of_two();
        // A mapping that no view points into can be moved, and then keeps its page tables.
        if let Some(mut mapping) = self.mapping.take().and_then(Arc::into_inner)
            // SAFETY: there is no view of it, and views are checked against the file's length.
            && unsafe { mapping.raw.remap(len as usize, RemapOptions::new().may_move(true)) }.is_ok()
        {
            mapping.prepared.get_mut().iter_mut().for_each(|set| set.grow(len as usize / CHUNK));
            return Ok(self.mapping.insert(mapping.into()).clone());
        }
        let mapping = MmapOptions::new()
            .len(len as usize)
            .map_raw(self.file.as_fd().as_raw_fd())
            .doing(&format!("map {len} bytes of shared memory"))?;
        mapping.advise(Advice::DontFork).doing("hide shared memory from forked children")?;
        // Best effort: a worker that crashes should not dump the whole window.
        let _ = mapping.advise(Advice::DontDump);
        let prepared = FixedBitSet::with_capacity(len as usize / CHUNK).into();
        Ok(self.mapping.insert(Arc::new(Mapping { raw: mapping, prepared })).clone())
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A mapped region. It keeps its mapping alive.
#[derive(Clone, Debug)]
pub struct View {
    mapping: Arc<Mapping>,
    offset: usize,
    len: usize,
}

impl View {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the region starts, for a NumPy array over it.
    pub fn address(&self) -> usize {
        self.mapping.raw.as_mut_ptr() as usize + self.offset
    }

    fn pointer(&self, at: usize, len: usize) -> Result<*mut u8> {
        if at.checked_add(len).is_none_or(|end| end > self.len) {
            let size = self.len;
            return Err(Error::internal(format!("{len} bytes at {at} overrun a region of {size}")));
        }
        Ok(self.mapping.raw.as_mut_ptr().wrapping_add(self.offset + at))
    }

    pub fn read(&self, at: usize, into: &mut [u8]) -> Result<()> {
        self.read_part(at, into, into.len())
    }

    /// Reads into a part of a buffer of `whole` bytes.
    pub fn read_part(&self, at: usize, into: &mut [u8], whole: usize) -> Result<()> {
        let from = self.pointer(at, into.len())?;
        // SAFETY: `pointer` checked the range against the region, and `Arena::view` the
        // region against a file that cannot shrink. No slice points into a mapping, so
        // the two do not overlap.
        unsafe { copy_cold_part(from, into.as_mut_ptr(), into.len(), whole) };
        Ok(())
    }

    pub fn write(&self, at: usize, bytes: &[u8]) -> Result<()> {
        let to = self.pointer(at, bytes.len())?;
        // SAFETY: as in `read_part`.
        unsafe { copy_part(bytes.as_ptr(), to, bytes.len(), self.len) };
        Ok(())
    }

    /// Copies a region of another arena to the start of this one.
    pub fn fill_from(&self, other: &Self) -> Result<()> {
        let (from, to) = (other.pointer(0, other.len)?, self.pointer(0, other.len)?);
        if Arc::ptr_eq(&self.mapping, &other.mapping) {
            return Err(Error::internal("a copy within one arena"));
        }
        // SAFETY: both ranges are in bounds, as in `read_part`, and in different mappings.
        unsafe { copy_part(from, to, other.len, self.len) };
        Ok(())
    }

    /// Reads the region's first word, which another process may be writing.
    pub fn load_word(&self) -> Result<u64> {
        let word = self.pointer(0, 8)?.cast::<u64>();
        if !word.is_aligned() {
            return Err(Error::internal("a region is not aligned"));
        }
        // SAFETY: the word is in bounds and aligned, and the mapping outlives the load.
        // Relaxed is enough: the word publishes nothing but itself.
        Ok(unsafe { AtomicU64::from_ptr(word) }.load(Ordering::Relaxed))
    }

    /// Maps the pages in one call instead of one fault each. Best effort.
    pub fn prepare_for_writing(&self) {
        self.prepare_part(0, self.len);
    }

    /// Like [`prepare_for_writing`](Self::prepare_for_writing), for `len` bytes at `at`.
    pub fn prepare_part(&self, at: usize, len: usize) {
        let start = self.offset + at.min(self.len);
        let end = start.saturating_add(len).min(self.offset + self.len);
        let chunks = start.div_ceil(CHUNK)..end / CHUNK;
        if !chunks.is_empty()
            && let Ok(mut prepared) = self.mapping.prepared.try_lock()
            && !prepared.contains_all_in_range(chunks.clone())
        {
            prepared.insert_range(chunks);
            let _ = self.mapping.raw.advise_range(Advice::PopulateWrite, start, end - start);
        }
    }
}
