//! Gives a batch that has one reader to that reader, instead of copying it.
//!
//! The reader gets a mapping of each large column, and the block's region stays allocated until
//! the last of them is dropped. The batch must behave as the reader's own memory all the same. So
//! before the process forks, and when the arena's server ends, its pages are *detached*: they are
//! copied in place, and the region is let go.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use potluck_core::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{Allocation, Doing, Uninherited, fork, generation};

/// Mapping a smaller column costs more than copying it.
pub(crate) const LEAST_BYTES: usize = 256 << 10;
/// A column keeps its whole block allocated, so older ones that the reader still has are detached.
const ATTACHED_BLOCKS: usize = 8;
/// Linux allows a process 65,530 mappings by default.
const MAX_MAPPINGS: usize = 8192;
/// Regions are reused, and a mapping that is reused with them has its page tables already.
const SPARE_MAPPINGS: usize = 128;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static TABLE: Mutex<Table> =
    Mutex::new(Table { attached: VecDeque::new(), spare: VecDeque::new() });

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Table>>> = const { RefCell::new(None) };
}

/// The descriptor of an arena. All who use one arena share one `Arc`, so the pointer identifies it.
type ArenaFile = Arc<Uninherited>;

struct Table {
    /// The oldest comes first.
    attached: VecDeque<Attached>,
    spare: VecDeque<(ArenaFile, Arc<Mapping>)>,
}

struct Attached {
    arena: ArenaFile,
    mapping: Arc<Mapping>,
    block: Arc<Allocation>,
}

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whole pages of an arena.
#[derive(Debug)]
struct Mapping {
    address: usize,
    pages: Range<u64>,
}

impl Mapping {
    fn new(arena: &ArenaFile, pages: Range<u64>) -> Result<Self> {
        let (len, access) =
            ((pages.end - pages.start) as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so no other memory is affected.
        let start = unsafe {
            rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, arena, pages.start)
        };
        let start = start.doing("map a batch")?;
        MAPPINGS.fetch_add(1, Ordering::Relaxed);
        let mapping = Self { address: start.expose_provenance(), pages };
        // SAFETY: the range is this mapping, and the advice changes none of its bytes.
        unsafe { rustix::mm::madvise(start, len, Advice::LinuxDontFork) }.doing("map a batch")?;
        Ok(mapping)
    }

    fn len(&self) -> usize {
        (self.pages.end - self.pages.start) as usize
    }

    /// Other threads may read and write the bytes meanwhile, and lose nothing.
    fn detach(&self, arena: &ArenaFile) -> rustix::io::Result<()> {
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address);
        let (access, file) = (ProtFlags::READ | ProtFlags::WRITE, arena.as_fd());
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: this replaces the mapping, in one step, by one that has the same bytes.
        unsafe {
            rustix::mm::mmap(start.cast(), self.len(), access, flags, file, self.pages.start)
        }?;
        // A private page follows the file until it is written, and populating is only best effort.
        for offset in (0..self.len()).step_by(rustix::param::page_size()) {
            // SAFETY: the byte is within the mapping, and keeps its value.
            let byte = unsafe { AtomicU8::from_ptr(start.add(offset)) };
            let value = byte.load(Ordering::Relaxed);
            let _ = byte.compare_exchange(value, value, Ordering::SeqCst, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: every column holds its mapping, so nothing points into this one any more.
        let _ = unsafe {
            rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.len())
        };
    }
}

impl Attached {
    fn detach(self) {
        if self.mapping.detach(&self.arena).is_err() {
            // The pages are still the arena's, so nobody else may ever have the region.
            std::mem::forget(self.block);
        }
    }
}

/// One block that is being handed over.
pub(crate) struct Handover<'a> {
    arena: &'a ArenaFile,
    block: Arc<Allocation>,
}

impl<'a> Handover<'a> {
    pub fn has_room() -> bool {
        MAPPINGS.load(Ordering::Relaxed) < MAX_MAPPINGS
    }

    /// The block must have no other reader. The caller has `unread` batches that it has not passed
    /// on yet.
    pub fn begin(arena: &'a ArenaFile, block: Allocation, unread: usize) -> Self {
        let mut table = table();
        let own = table.attached.iter().filter(|it| Arc::ptr_eq(&it.arena, arena));
        let mut blocks: Vec<_> = own.map(|it| Arc::downgrade(&it.block)).collect();
        blocks.dedup_by(|a, b| a.ptr_eq(b));
        blocks.truncate((blocks.len() + 1).saturating_sub(ATTACHED_BLOCKS + unread));
        let is_old = |block: &Weak<_>, it: &Attached| block.as_ptr() == Arc::as_ptr(&it.block);
        table.detach(|it| blocks.iter().any(|block| is_old(block, it)));
        Self { arena, block: block.into() }
    }

    /// `span` lies within the block.
    pub fn column(&self, span: Range<usize>) -> Result<Column> {
        let (offset, page) = (self.block.region.offset, rustix::param::page_size() as u64);
        let (start, end) = (offset + span.start as u64, offset + span.end as u64);
        let pages = start / page * page..end.next_multiple_of(page);
        let mut table = table();
        let fits = |(arena, it): &(ArenaFile, Arc<Mapping>)| {
            Arc::ptr_eq(arena, self.arena) && it.pages == pages
        };
        let mapping = match table.spare.iter().position(fits).and_then(|at| table.spare.remove(at))
        {
            Some((_, mapping)) => mapping,
            None => Arc::new(Mapping::new(self.arena, pages)?),
        };
        let (arena, block) = (self.arena.clone(), self.block.clone());
        table.attached.push_back(Attached { arena, mapping: mapping.clone(), block });
        let address = mapping.address + (start % page) as usize;
        Ok(Column { address, mapping, generation: generation() })
    }
}

#[derive(Debug)]
pub(crate) struct Column {
    pub address: usize,
    mapping: Arc<Mapping>,
    generation: u32,
}

impl Drop for Column {
    fn drop(&mut self) {
        if self.generation != generation() {
            return;
        }
        let mut table = table();
        let place = table.attached.iter().position(|it| Arc::ptr_eq(&it.mapping, &self.mapping));
        if let Some(Attached { arena, mapping, .. }) =
            place.and_then(|at| table.attached.remove(at))
        {
            table.spare.push_back((arena, mapping));
            if table.spare.len() > SPARE_MAPPINGS {
                table.spare.pop_front();
            }
        }
    }
}

impl Table {
    fn detach(&mut self, is_due: impl Fn(&Attached) -> bool) {
        let (due, rest): (VecDeque<_>, _) = self.attached.drain(..).partition(is_due);
        self.attached = rest;
        due.into_iter().for_each(Attached::detach);
    }
}

/// Detaches every batch, and keeps the table locked so that no other is handed over meanwhile.
extern "C" fn before_fork() {
    let mut table = table();
    table.detach(|_| true);
    HELD_OVER_FORK.set(Some(table));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

/// A forked child has neither the spare mappings nor the arenas' descriptors.
extern "C" fn in_child() {
    if let Some(mut table) = HELD_OVER_FORK.take() {
        std::mem::forget(std::mem::take(&mut table.spare));
    }
}

/// This must be called before any batch is handed over.
pub(crate) fn watch_forks() {
    static HANDLERS: Once = Once::new();
    // Before a fork, the handlers that were added last run first. These must run before those of
    // `fork` lock the list of descriptors, because detaching may close a descriptor.
    fork::watch_forks();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions of a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

/// Detaches the batches of an arena, and lets go of it.
pub(crate) fn leave(arena: &ArenaFile) {
    let mut table = table();
    table.detach(|it| Arc::ptr_eq(&it.arena, arena));
    table.spare.retain(|(other, _)| !Arc::ptr_eq(other, arena));
}
