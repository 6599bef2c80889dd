//! The file that holds a directory's limit, its counters, and who is computing which entry.
//!
//! It is a row of 64-bit words: a header, and then a slot of counters for each open store. A store
//! owns its slot by a lock on a byte, which ends with its process, and it alone writes there.
//!
//! The file is read and written, not mapped, because a mapping of a file that was truncated or
//! whose disk is full kills the process. Nothing in it is needed to read an entry or to keep the
//! limit, so damage to it only resets the counters.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use potluck_shm::Uninherited;
use rustix::fs::OFlags;

use crate::directory::{LEDGER, Root};
use crate::period::{PERIOD_WORDS, Period};
use crate::{Key, lock};

const MAGIC: u64 = u64::from_le_bytes(*b"PLKLEDG2");
const SLOT_WORDS: usize = 3;
const HEADER_WORDS: usize = Word::Period as usize + PERIOD_WORDS;
const MAX_SLOTS: usize = 4096;
/// Linux gives no process a higher id than this.
const MAX_PID: u64 = 1 << 22;

#[derive(Clone, Copy)]
pub enum Word {
    Magic,
    /// The limit that a job last asked for, or zero.
    Limit,
    /// What the folders of earlier formats took when they were last measured.
    OldBytes,
    /// The time at which those folders had last been written to when they were measured.
    OldWritten,
    /// Packs that were last used before this time may be evicted.
    IdleBefore,
    /// The first of the words of the [`Period`].
    Period,
}

/// What stores have done since the directory was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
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
            hits: self.hits.wrapping_add(slot[0]),
            misses: self.misses.wrapping_add(slot[1]),
            saved_time: self.saved_time.wrapping_add(slot[2]),
        }
    }

    fn words(self) -> [u64; SLOT_WORDS] {
        [self.hits, self.misses, self.saved_time]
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
        let file = root.hold_file(LEDGER, OFlags::RDWR | OFlags::CREATE)?;
        let mut ledger = Self { file, slot: 0, own: Mutex::default() };
        while !ledger.try_lock(ledger.slot as u64, 1)? {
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
        // first words.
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

    /// A time in the future comes from damage, and would make every pack idle for ever.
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
        let mut own = lock(&self.own);
        *own = own.plus(&more.words());
        self.write(HEADER_WORDS + SLOT_WORDS * self.slot, &own.words())
    }

    /// Says that this store is computing `key`. If another already is, this returns its process.
    ///
    /// The kernel does not say who holds this kind of lock, so the lock is as many bytes
    /// longer than one as the process's id says.
    pub fn claim(&self, key: Key) -> Option<u32> {
        let start = claim_start(key);
        if self.try_lock(start, 1 + u64::from(std::process::id())).unwrap_or(true) {
            return None;
        }
        let held = self.request(libc::F_OFD_GETLK, libc::F_WRLCK, start, 1);
        Some(held.map_or(0, |held| (held.l_len as u32).saturating_sub(1)))
    }

    /// Gives up a claim, or only its process's id if the entry has yet to be published.
    pub fn release(&self, key: Key, is_pending: bool) {
        let start = claim_start(key) + u64::from(is_pending);
        let _ = self.request(libc::F_OFD_SETLK, libc::F_UNLCK, start, 1 + MAX_PID);
    }

    pub fn is_deleted(&self) -> bool {
        rustix::fs::fstat(&self.file).map_or(true, |stat| stat.st_nlink == 0)
    }

    fn write(&self, first_word: usize, words: &[u64]) -> io::Result<()> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let written = rustix::io::pwrite(&self.file, &bytes, 8 * first_word as u64)?;
        if written == bytes.len() { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    fn try_lock(&self, start: u64, length: u64) -> io::Result<bool> {
        match self.request(libc::F_OFD_SETLK, libc::F_WRLCK, start, length) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }

    /// These locks belong to the open file, not to the process. No command that waits is used.
    #[allow(unsafe_code)]
    fn request(&self, command: i32, kind: i32, start: u64, length: u64) -> io::Result<libc::flock> {
        let mut request = libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: start as libc::off_t,
            l_len: length as libc::off_t,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and the call touches only `request`, which outlives it.
        match unsafe { libc::fcntl(self.file.as_fd().as_raw_fd(), command, &raw mut request) } {
            0 => Ok(request),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Each key has a range of bytes of its own, past those of the slots.
fn claim_start(key: Key) -> u64 {
    (1 + (key.hash() >> 26)) * 2 * MAX_PID
}
