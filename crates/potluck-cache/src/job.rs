//! Counters that a job's process shares with its workers, one record for each cached function.
//!
//! They are in memory without a name, so they end with the job. A worker reaches them through
//! `/proc`, which works however it was started.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};
use potluck_shm::Uninherited;
use rustix::fs::{MemfdFlags, SealFlags};

/// The counters in a record.
const RECORD_WORDS: usize = 7;
const NAME: &str = "potluck-cache-counters-1";
const RECORDS: usize = 1 << 14;
const MAX_PROBES: usize = 64;
const SIZE: usize = RECORDS * size_of::<Record>();

#[repr(C)]
struct Record {
    id: AtomicU64,
    words: [AtomicU64; RECORD_WORDS],
}

/// A forked child must neither use nor drop this.
pub struct JobCounters {
    memory: MmapRaw,
    /// Kept open so that workers can find it.
    _file: Option<Uninherited>,
}

impl JobCounters {
    pub fn create() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Uninherited::open(|| rustix::fs::memfd_create(NAME, flags))?;
        rustix::fs::ftruncate(&file, SIZE as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let memory = MmapOptions::new().len(SIZE).map_raw(file.as_fd().as_raw_fd())?;
        Ok(Self { memory, _file: Some(file) })
    }

    /// The counters that another process of this user has created.
    pub fn of_process(pid: u32) -> Option<Self> {
        let target = format!("/memfd:{NAME} (deleted)");
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
        let mut paths = descriptors.flatten().map(|descriptor| descriptor.path());
        let path =
            paths.find(|path| path.read_link().is_ok_and(|to| to.as_os_str() == &*target))?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        let is_sealed = rustix::fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
        if !is_sealed || file.metadata().ok()?.len() != SIZE as u64 {
            return None;
        }
        Some(Self { memory: MmapOptions::new().len(SIZE).map_raw(&file).ok()?, _file: None })
    }

    /// The record with this id, which starts at zero.
    pub fn record(&self, id: u64) -> &[AtomicU64; RECORD_WORDS] {
        let (records, id) = (self.records(), id | 1 << 63);
        let probe = |step: usize| &records[(id as usize % RECORDS + step) % RECORDS];
        let is_ours = |record: &&Record| {
            record
                .id
                .compare_exchange(0, id, Relaxed, Relaxed)
                .map_or_else(|held| held == id, |_| true)
        };
        let record = (0..MAX_PROBES).map(probe).find(is_ours).unwrap_or_else(|| {
            // A job with this many functions has long since dropped most of them.
            let record = probe(0);
            record.words.iter().for_each(|word| word.store(0, Relaxed));
            record.id.store(id, Relaxed);
            record
        });
        &record.words
    }

    #[allow(unsafe_code)]
    fn records(&self) -> &[Record] {
        // SAFETY: the mapping is aligned to a page, lives as long as `self`, and is sealed against
        // shrinking below `SIZE`. A record is only atomics, for which any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), RECORDS) }
    }
}
