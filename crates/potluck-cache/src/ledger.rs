//! The file through which the processes of a cache agree on its size.
//!
//! It is a row of 64-bit words: a header, and then a slot for each open store. A store owns its
//! slot by a lock on a byte, which ends with its process, and it alone writes there. A writer adds
//! an entry's cost to its slot and then reads all slots, so of two writers at least one sees the
//! other. Slots only grow. Deletions enter through a sweep, which sets [`Word::Correction`].
//!
//! The file is read and written, not mapped, because a mapping of a file that was truncated or
//! whose disk is full kills the process. Nothing in it is needed to read an entry, and a sweep
//! repairs any damage.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};

use potluck_shm::Uninherited;
use rustix::fs::{Mode, OFlags};

use crate::Key;
use crate::directory::{LEDGER, Root};
use crate::policy::{self, Period};

const MAGIC: u64 = u64::from_le_bytes(*b"PLKLEDG1");
const SLOT_WORDS: usize = 4;
const HEADER_WORDS: usize = Word::Period as usize + policy::PERIOD_WORDS;
const MAX_SLOTS: usize = 4096;

#[derive(Clone, Copy)]
pub enum Word {
    Magic,
    /// The limit that a job last asked for, or zero.
    Limit,
    /// What to add to the slots' bytes to get the size on disk. It wraps around.
    Correction,
    /// The time at which the next sweep is due.
    NextSweep,
    /// Entries that were last used before this time may be evicted.
    IdleBefore,
    /// The first of the words of the [`Period`].
    Period,
}

/// What stores have done since the directory was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub written_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    /// The nanoseconds that the hits' values once took to compute.
    pub saved_time: u64,
}

impl Totals {
    pub fn saved_seconds(self) -> f64 {
        self.saved_time as f64 / 1e9
    }

    fn plus(self, slot: &[u64]) -> Self {
        Self {
            written_bytes: self.written_bytes.wrapping_add(slot[0]),
            hits: self.hits.wrapping_add(slot[1]),
            misses: self.misses.wrapping_add(slot[2]),
            saved_time: self.saved_time.wrapping_add(slot[3]),
        }
    }

    fn words(self) -> [u64; SLOT_WORDS] {
        [self.written_bytes, self.hits, self.misses, self.saved_time]
    }
}

/// The whole ledger at one moment.
pub struct Snapshot(Vec<u64>);

impl Snapshot {
    pub fn read(file: impl AsFd) -> io::Result<Self> {
        let mut bytes = vec![0; 4096];
        let mut length = rustix::io::pread(&file, &mut bytes[..], 0)?;
        if length == bytes.len() {
            bytes.resize(8 * (HEADER_WORDS + SLOT_WORDS * MAX_SLOTS), 0);
            length = rustix::io::pread(&file, &mut bytes[..], 0)?;
        }
        let words = bytes[..length].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let mut words: Vec<_> = words.collect();
        if words.first() != Some(&MAGIC) {
            words.clear();
        }
        words.resize(words.len().max(HEADER_WORDS), 0);
        Ok(Self(words))
    }

    pub fn get(&self, word: Word) -> u64 {
        self.0[word as usize]
    }

    pub fn period(&self) -> Period {
        Period::from_words(std::array::from_fn(|at| self.0[Word::Period as usize + at]))
    }

    pub fn totals(&self) -> Totals {
        self.slots().fold(Totals::default(), Totals::plus)
    }

    /// At least as many bytes as the cache takes on disk.
    pub fn size(&self) -> u64 {
        self.totals().written_bytes.wrapping_add(self.get(Word::Correction))
    }

    fn slots(&self) -> impl Iterator<Item = &[u64]> {
        self.0[HEADER_WORDS..].chunks_exact(SLOT_WORDS)
    }
}

#[derive(Debug)]
pub struct Ledger {
    file: Uninherited,
    slot: usize,
    own: Mutex<Totals>,
}

impl Ledger {
    pub fn open(root: &Root) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mode = Mode::RUSR | Mode::WUSR;
        let file = Uninherited::open(|| rustix::fs::openat(&root.0, LEDGER, flags, mode))?;
        let mut ledger = Self { file, slot: 0, own: Mutex::default() };
        while !ledger.lock_byte(ledger.slot as u64, libc::F_WRLCK)? {
            ledger.slot += 1;
            if ledger.slot == MAX_SLOTS {
                return Err(io::Error::other(format!("it is already open {MAX_SLOTS} times")));
            }
        }
        let inherited =
            ledger.read()?.slots().nth(ledger.slot).map(|slot| Totals::default().plus(slot));
        ledger.own = Mutex::new(inherited.unwrap_or_default());
        Ok(ledger)
    }

    /// Reads the ledger, and starts it afresh if it is new or damaged.
    pub fn read(&self) -> io::Result<Snapshot> {
        let snapshot = Snapshot::read(&self.file)?;
        if snapshot.get(Word::Magic) == MAGIC {
            return Ok(snapshot);
        }
        // Zeros are written only over garbage. In a new file they could erase another store's
        // first reservation.
        if !matches!(self.get(Word::Magic), 0 | MAGIC) {
            rustix::fs::ftruncate(&self.file, 0)?;
        }
        self.set(Word::Magic, MAGIC)?;
        Snapshot::read(&self.file)
    }

    pub fn get(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        let _ = rustix::io::pread(&self.file, &mut bytes, 8 * word as u64);
        u64::from_le_bytes(bytes)
    }

    /// A time in the future comes from damage, and would make every entry idle for ever.
    pub fn idle_before(&self) -> u64 {
        Some(self.get(Word::IdleBefore)).filter(|time| *time <= crate::now()).unwrap_or(0)
    }

    pub fn set(&self, word: Word, value: u64) -> io::Result<()> {
        self.write(word as usize, &[value])
    }

    /// Writes the words that differ, so that processes seldom undo each other's changes.
    pub fn update_period(&self, before: &Period, after: &Period) -> io::Result<()> {
        let pairs = before.words().into_iter().zip(after.words()).enumerate();
        let mut changed = pairs.filter(|(_, (before, after))| before != after);
        changed.try_for_each(|(at, (_, word))| self.write(Word::Period as usize + at, &[word]))
    }

    pub fn add(&self, more: Totals) -> io::Result<()> {
        let mut own = self.own.lock().unwrap_or_else(PoisonError::into_inner);
        *own = own.plus(&more.words());
        self.write(HEADER_WORDS + SLOT_WORDS * self.slot, &own.words())
    }

    /// Says that this store is computing `key`. Returns false if another already is.
    pub fn claim(&self, key: Key) -> bool {
        self.lock_byte(claim_byte(key), libc::F_WRLCK).unwrap_or(true)
    }

    pub fn release(&self, key: Key) {
        let _ = self.lock_byte(claim_byte(key), libc::F_UNLCK);
    }

    pub fn is_deleted(&self) -> bool {
        rustix::fs::fstat(&self.file).map_or(true, |stat| stat.st_nlink == 0)
    }

    fn write(&self, first_word: usize, words: &[u64]) -> io::Result<()> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let written = rustix::io::pwrite(&self.file, &bytes, 8 * first_word as u64)?;
        if written == bytes.len() { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    /// Takes or gives up a lock that belongs to the open file, not to the process. Never waits.
    #[allow(unsafe_code)]
    fn lock_byte(&self, at: u64, kind: libc::c_int) -> io::Result<bool> {
        let request = libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: at as libc::off_t,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and the call only reads `request`, which outlives it.
        if unsafe { libc::fcntl(self.file.as_fd().as_raw_fd(), libc::F_OFD_SETLK, &request) } == 0 {
            return Ok(true);
        }
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EAGAIN | libc::EACCES) => Ok(false),
            _ => Err(error),
        }
    }
}

fn claim_byte(key: Key) -> u64 {
    MAX_SLOTS as u64 + (key.hash() >> 2)
}
