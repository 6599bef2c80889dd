//! The memory that a batch lives in. It belongs to one process, and to one batch at a time.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{Advice, MmapMut};
use potluck_core::Result;

use crate::Doing;
use crate::allocator::ALIGNMENT;
use crate::handover::Column;

/// Below this, the allocator reuses memory well enough by itself.
const POOLED_FROM: usize = 64 << 10;
/// From this size on a buffer asks for huge pages, which are several times faster to fill at first.
const HUGE_FROM: usize = 4 << 20;

/// For Potluck's own processes only. glibc would give each freed batch or network buffer back to
/// the kernel, and faulting it in again costs more than all the copying.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 128 << 20)]
    {
        // SAFETY: `mallopt` takes no pointer, and these two only tune when memory is mapped.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

#[derive(Debug)]
struct Memory {
    start: NonNull<u8>,
    capacity: usize,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Heap(Layout),
    Mapped(#[expect(dead_code, reason = "it keeps the mapping")] MmapMut),
    Lent(Box<dyn std::any::Any + Send + Sync>),
    HandedOver(#[expect(dead_code, reason = "it keeps the mapping")] Column),
}

// SAFETY: a `Memory` is the only way to its bytes, and its `Buffer` lends them by Rust's rules.
unsafe impl Send for Memory {}
// SAFETY: `&Memory` gives an address but no access.
unsafe impl Sync for Memory {}

impl Memory {
    fn allocate(capacity: usize) -> Result<Self> {
        if capacity >= HUGE_FROM {
            let mut mapping = MmapMut::map_anon(capacity).doing("allocate a batch")?;
            let _ = mapping.advise(Advice::HugePage);
            let start = NonNull::from(&mut mapping[..]).cast();
            return Ok(Self { start, capacity, source: Source::Mapped(mapping) });
        }
        let layout = Layout::from_size_align(capacity.max(1), ALIGNMENT as usize).ok();
        layout
            .and_then(|layout| {
                // SAFETY: the layout's size is not zero.
                let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
                Some(Self { start, capacity, source: Source::Heap(layout) })
            })
            .ok_or(rustix::io::Errno::NOMEM)
            .doing("allocate a batch")
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Source::Heap(layout) = self.source {
            // SAFETY: `allocate` got this pointer with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

#[derive(Debug, Default)]
struct Spares {
    returned: Vec<Memory>,
    lent: Vec<Memory>,
    /// How many returned buffers to keep.
    keep: usize,
}

/// Hands out buffers, and takes the large ones back when they are dropped.
#[derive(Clone, Debug, Default)]
pub struct BufferPool(Arc<Mutex<Spares>>);

impl BufferPool {
    pub fn take(&self, len: usize) -> Result<Buffer> {
        let fits = |memory: &Memory| (len..=len.saturating_mul(2)).contains(&memory.capacity);
        let spare = self.0.lock().ok().and_then(|mut spares| {
            let Spares { lent, returned, .. } = &mut *spares;
            [lent, returned]
                .into_iter()
                .find_map(|list| Some(list.remove(list.iter().rposition(fits)?)))
        });
        let memory = spare.map_or_else(|| Memory::allocate(len), Ok)?;
        Ok(Buffer { memory: Some(memory), len, pool: Arc::downgrade(&self.0) })
    }

    /// Whether foreign memory is on offer, which a batch is then meant to be copied to.
    pub(crate) fn has_lent(&self) -> bool {
        self.0.lock().is_ok_and(|spares| !spares.lent.is_empty())
    }

    /// Keeps up to `buffers` dropped buffers for reuse.
    pub fn keep_at_least(&self, buffers: usize) {
        if let Ok(mut spares) = self.0.lock() {
            spares.keep = spares.keep.max(buffers);
        }
    }

    /// Offers foreign memory, such as pinned pages, for one use. Only the newest `limit`
    /// offers are kept.
    ///
    /// # Safety
    ///
    /// `capacity` bytes at `start` must be writable, and used by nobody else, until
    /// `owner` is dropped or taken back through [`Buffer::lender`].
    pub unsafe fn lend(
        &self,
        start: NonNull<u8>,
        capacity: usize,
        owner: Box<dyn std::any::Any + Send + Sync>,
        limit: usize,
    ) {
        let surplus: Vec<_> = match self.0.lock() {
            Ok(mut spares) => {
                spares.lent.push(Memory { start, capacity, source: Source::Lent(owner) });
                let surplus = spares.lent.len().saturating_sub(limit);
                spares.lent.drain(..surplus).collect()
            }
            Err(_) => Vec::new(),
        };
        // An owner's destructor may drop a buffer, so it runs outside the lock.
        drop(surplus);
    }
}

#[derive(Debug)]
pub struct Buffer {
    memory: Option<Memory>,
    len: usize,
    pool: Weak<Mutex<Spares>>,
}

impl Buffer {
    /// `len` is that of the column's span.
    pub(crate) fn handed_over(column: Column, len: usize) -> Option<Self> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(column.address))?;
        let memory = Memory { start, capacity: len, source: Source::HandedOver(column) };
        Some(Self { memory: Some(memory), len, pool: Weak::new() })
    }

    fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("only drop takes the memory")
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the bytes start, for a NumPy array over them.
    pub fn address(&self) -> usize {
        self.memory().start.as_ptr() as usize
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `len` is at most the capacity, and this buffer alone has the memory.
        unsafe { std::slice::from_raw_parts_mut(self.memory().start.as_ptr(), self.len) }
    }

    /// The owner that was given to [`BufferPool::lend`], if this buffer is foreign memory.
    pub fn lender(&self) -> Option<&(dyn std::any::Any + Send + Sync)> {
        match &self.memory().source {
            Source::Lent(owner) => Some(owner.as_ref()),
            _ => None,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: as in `bytes_mut`, which cannot be called while this is borrowed.
        unsafe { std::slice::from_raw_parts(self.memory().start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // `try_lock`, because in a forked child the lock may be held for ever.
        if let Some(memory) = self.memory.take()
            && matches!(memory.source, Source::Heap(_) | Source::Mapped(_))
            && memory.capacity >= POOLED_FROM
            && let Some(pool) = self.pool.upgrade()
            && let Ok(mut spares) = pool.try_lock()
        {
            spares.returned.push(memory);
            if spares.returned.len() > spares.keep {
                spares.returned.remove(0);
            }
        }
    }
}
