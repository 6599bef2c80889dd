//! Reading and writing entries, within the limit.

use std::fs::{File, FileTimes};
use std::io::{self, BufReader, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{FlockOperation, Mode, OFlags, Timespec, Timestamps};

use crate::directory::{
    self, BLOCK, LEDGER, NAME_BYTES, Root, disk_size, entry_name, folder_name, last_used,
};
use crate::entry::{Encoded, Index, Reader};
use crate::ledger::{Ledger, Snapshot, Totals, Word};
use crate::sweep::{self, sweep};
use crate::{Key, SECOND, Stamp, now};

/// The limit of a directory for which no job has ever named one.
pub const DEFAULT_LIMIT: u64 = 10 << 30;
/// This much is kept back, because a folder is made or grows by whole blocks.
const FOLDER_GROWTH: u64 = 2 * BLOCK;
/// What the folders and the ledger take. An entry that leaves less than this can never fit.
const OVERHEAD: u64 = 4 * BLOCK + FOLDER_GROWTH;
/// The cache leaves this much of a disk to checkpoints and logs, or a twentieth of a small one.
const SPARE_DISK: u64 = 1 << 30;
/// A hit writes the time of use only if the recorded one is this old, or the policy needs it.
const USE_RESOLUTION: u64 = 600 * SECOND;

/// An entry whose files are unchanged. Its value has yet to be read and checked.
pub type Found = Reader<BufReader<File>>;

/// The entries of one function with one set of settings.
#[derive(Clone, Debug)]
pub struct Function {
    pub digest: u128,
    pub name: String,
    pub entries: u64,
    pub bytes: u64,
    /// In nanoseconds since 1970.
    pub last_used: u64,
}

/// The state of a directory, from its ledger alone.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub bytes: u64,
    pub limit: u64,
    pub totals: Totals,
}

impl Summary {
    /// Returns `None` if the directory holds no cache of this user's. This writes nothing.
    pub fn of(directory: &Path) -> io::Result<Option<Self>> {
        unless_missing(Root::open(directory, false).and_then(|root| Self::read(&root, None)))
    }

    fn read(root: &Root, limit: Option<u64>) -> io::Result<Self> {
        let snapshot = Snapshot::read(root.open_file(LEDGER, OFlags::RDONLY)?)?;
        let limit = limit_of(&snapshot, limit);
        Ok(Self { bytes: snapshot.size(), limit, totals: snapshot.totals() })
    }
}

/// One process's way into a cache directory. A forked child must neither use nor drop it.
#[derive(Debug)]
pub struct Store {
    root: Root,
    /// Without a ledger, as on a read-only disk, entries can still be read.
    ledger: io::Result<Ledger>,
    limit: Option<u64>,
}

impl Store {
    /// Opens the directory, and makes it if need be. A `limit` is remembered for stores that name
    /// none.
    pub fn create(directory: &Path, limit: Option<u64>) -> io::Result<Self> {
        let root = Root::open(directory, true)?;
        let ledger = Ledger::open(&root).and_then(|ledger| {
            limit.map_or(Ok(()), |limit| ledger.set(Word::Limit, limit))?;
            Ok(ledger)
        });
        Ok(Self { root, ledger, limit })
    }

    /// Opens the directory, or returns `None` if it holds no cache of this user's.
    pub fn open(directory: &Path) -> io::Result<Option<Self>> {
        let root = unless_missing(Root::open(directory, false))?;
        Ok(root.map(|root| Self { ledger: Ledger::open(&root), root, limit: None }))
    }

    /// Evicts the least recently used entries, if the directory was filled under a higher limit.
    /// Returns how many bytes that freed.
    pub fn shrink_to_limit(&self) -> io::Result<u64> {
        let ledger = self.ledger()?;
        let size_and_limit = || self.summary().map(|summary| (summary.bytes, summary.limit));
        // A full cache can look a little too large, while writers race for the last room.
        let (size, limit) = size_and_limit()?;
        if size <= limit {
            return Ok(0);
        }
        self.recount()?;
        let (size, _) = size_and_limit()?;
        if size > limit {
            sweep(&self.root, ledger, limit, u64::MAX)?;
        }
        Ok(size.saturating_sub(size_and_limit()?.0))
    }

    /// Whether somebody has deleted the directory or its ledger. It must then be opened anew.
    pub fn is_deleted(&self) -> bool {
        self.ledger.as_ref().map_or_else(|_| self.root.is_deleted(), Ledger::is_deleted)
    }

    /// Looks an entry up. One that is damaged or out of date is deleted.
    pub fn find(&self, key: Key) -> Option<Found> {
        let name = entry_name(key);
        let (found, used) = self.open_entry(&name)?;
        let is_good = |found: &Found| {
            found.index().key == key && found.index().files.iter().all(Stamp::is_current)
        };
        let found = found.ok().filter(is_good);
        match found {
            Some(_) => self.note_use(&name, used),
            None => self.remove(key),
        }
        found
    }

    pub fn remove(&self, key: Key) {
        let _ = self.root.remove(&entry_name(key));
    }

    /// Adds to the counters that `potluck top` shows.
    pub fn count(&self, hits: u64, misses: u64, saved_time: u64) {
        if let Ok(ledger) = &self.ledger {
            let _ = ledger.add(Totals { written_bytes: 0, hits, misses, saved_time });
        }
    }

    /// Says that this store is computing `key`, until [`Self::release`] or the end of its process.
    /// Returns false if another already is.
    pub fn claim(&self, key: Key) -> bool {
        self.ledger.as_ref().map_or(true, |ledger| ledger.claim(key))
    }

    pub fn release(&self, key: Key) {
        if let Ok(ledger) = &self.ledger {
            ledger.release(key);
        }
    }

    /// Stores an entry. Returns false if the limit leaves no room for it.
    pub fn put(&self, index: &Index, parts: &[&[u8]]) -> io::Result<bool> {
        let ledger = self.ledger()?;
        let encoded = Encoded::new(index, parts)?;
        let cost = disk_size(encoded.size()) + NAME_BYTES;
        if !self.find_room(ledger, index.key, cost)? {
            return Ok(false);
        }
        self.check_disk(cost)?;
        let name = directory::temporary_name(cost);
        let file = self.root.open_file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        let write = || {
            rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            ledger.add(Totals { written_bytes: cost, ..Totals::default() })?;
            if !self.fits(&ledger.read()?, 0) {
                return Ok(false);
            }
            encoded.write_to(&file)?;
            file.set_times(FileTimes::new().set_modified(SystemTime::now()))?;
            self.publish(ledger, &name, index.key)
        };
        let outcome = write();
        if !matches!(outcome, Ok(true)) {
            let _ = self.root.remove(&name);
        }
        outcome
    }

    pub fn summary(&self) -> io::Result<Summary> {
        Summary::read(&self.root, self.limit)
    }

    /// Counts the size in the summary afresh. This looks at every entry.
    pub fn recount(&self) -> io::Result<()> {
        let ledger = self.ledger()?;
        sweep(&self.root, ledger, u64::MAX, ledger.idle_before())
    }

    /// The functions that have entries, the most recently used first. This looks at every entry.
    pub fn functions(&self) -> io::Result<Vec<Function>> {
        let mut functions = Vec::new();
        for digest in self.root.functions()? {
            let folder = folder_name(digest);
            let mut function =
                Function { digest, name: String::new(), entries: 0, bytes: 0, last_used: 0 };
            for (name, found) in self.root.list(&folder).into_iter().flatten() {
                function.entries += 1;
                function.bytes = function.bytes.saturating_add(disk_size(found.len()));
                function.last_used = function.last_used.max(last_used(&found));
                if function.name.is_empty()
                    && let Some((Ok(entry), _)) = self.open_entry(&format!("{folder}/{name}"))
                {
                    function.name.clone_from(&entry.index().name);
                }
            }
            functions.extend((function.entries > 0).then_some(function));
        }
        functions.sort_by_key(|function| std::cmp::Reverse(function.last_used));
        Ok(functions)
    }

    /// Deletes the entries of a function. Their bytes stay counted until the next sweep.
    pub fn clear(&self, function: u128) -> io::Result<()> {
        // A job may be adding entries or deleting them meanwhile.
        match std::fs::remove_dir_all(self.root.path(&folder_name(function))) {
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
            {
                Err(error)
            }
            _ => self.ledger()?.set(Word::NextSweep, 0),
        }
    }

    fn ledger(&self) -> io::Result<&Ledger> {
        self.ledger.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    fn fits(&self, snapshot: &Snapshot, cost: u64) -> bool {
        snapshot.size().saturating_add(cost + FOLDER_GROWTH) <= limit_of(snapshot, self.limit)
    }

    /// The entry with its time of last use, or `None` if there is no such file.
    fn open_entry(&self, name: &str) -> Option<(io::Result<Found>, u64)> {
        let file = self.root.open_file(name, OFlags::RDONLY).ok()?;
        let found = file.metadata().ok()?;
        let source = BufReader::with_capacity(BLOCK as usize, file);
        Some((Reader::open(source, found.len()), last_used(&found)))
    }

    fn note_use(&self, name: &str, used: u64) {
        let Ok(ledger) = &self.ledger else { return };
        let now = now();
        let is_first_in_period = (used.saturating_add(1)..=now).contains(&ledger.get(Word::Period));
        if is_first_in_period && let Ok(snapshot) = ledger.read() {
            let mut period = snapshot.period();
            period.note_first_use();
            let _ = ledger.update_period(&snapshot.period(), &period);
        }
        if is_first_in_period || now.abs_diff(used) > USE_RESOLUTION {
            let time = Timespec { tv_sec: (now / SECOND) as _, tv_nsec: (now % SECOND) as _ };
            let times = Timestamps { last_access: time, last_modification: time };
            let _ = rustix::fs::utimensat(&self.root.0, name, &times, rustix::fs::AtFlags::empty());
        }
    }

    fn find_room(&self, ledger: &Ledger, key: Key, cost: u64) -> io::Result<bool> {
        let mut snapshot = ledger.read()?;
        if sweep::is_due(snapshot.get(Word::NextSweep)) {
            self.recount()?;
            snapshot = ledger.read()?;
        }
        let limit = limit_of(&snapshot, self.limit);
        if self.fits(&snapshot, cost) || cost + OVERHEAD > limit {
            return Ok(self.fits(&snapshot, cost));
        }
        if ledger.idle_before() == 0 {
            let mut period = snapshot.period();
            let idle_before = period.note_refusal(key.hash(), cost, limit, now());
            ledger.update_period(&snapshot.period(), &period)?;
            let Some(idle_before) = idle_before else { return Ok(false) };
            ledger.set(Word::IdleBefore, idle_before)?;
        }
        // One store evicts, while the others go on without storing. The claim is on the key that
        // no entry has.
        let evicting = Key { function: 0, arguments: 0 };
        if !ledger.claim(evicting) {
            return Ok(false);
        }
        // A sweep looks at every entry, so it makes room for more than one.
        let target = limit.saturating_sub((limit / 8).max(cost + FOLDER_GROWTH));
        let swept = sweep(&self.root, ledger, target, ledger.idle_before());
        ledger.release(evicting);
        swept?;
        Ok(self.fits(&ledger.read()?, cost))
    }

    fn check_disk(&self, cost: u64) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(&self.root.0)?;
        let spare = SPARE_DISK.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        // A file system without a size of its own reports no blocks.
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < spare + cost {
            return Err(io::Error::new(ErrorKind::StorageFull, "the disk is full, or nearly"));
        }
        Ok(())
    }

    fn publish(&self, ledger: &Ledger, temporary: &str, key: Key) -> io::Result<bool> {
        let root = &self.root.0;
        let rename = || rustix::fs::renameat(root, temporary, root, entry_name(key));
        // A sweep deletes an empty folder, so one that was just made may be gone again.
        for _ in 0..3 {
            match rename() {
                Err(rustix::io::Errno::NOENT) => {}
                outcome => return Ok(outcome.map(|()| true)?),
            }
            match rustix::fs::mkdirat(root, folder_name(key.function), Mode::RWXU) {
                Ok(()) => ledger.add(Totals { written_bytes: BLOCK, ..Totals::default() })?,
                Err(rustix::io::Errno::EXIST | rustix::io::Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(false)
    }
}

fn limit_of(snapshot: &Snapshot, own: Option<u64>) -> u64 {
    let remembered = Some(snapshot.get(Word::Limit)).filter(|&limit| limit > 0);
    own.or(remembered).unwrap_or(DEFAULT_LIMIT)
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
