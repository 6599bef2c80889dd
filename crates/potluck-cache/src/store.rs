//! One process's way into a cache directory: finding entries, and adding them.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, OFlags};

use crate::catalog::Catalog;
use crate::directory::{self, LEDGER, PackName, Root, folder_name};
use crate::entry::Encoded;
use crate::ledger::{Ledger, Snapshot, Totals, Word};
use crate::pack::{Item, Writer};
use crate::room::Room;
use crate::usage::{FunctionUsage, Usage, tree_bytes};
use crate::{About, Access, Found, Function, Key, SECOND, lock, now};

/// The limit of a directory for which no job has ever named one.
pub const DEFAULT_LIMIT: u64 = 10 << 30;
/// A hit writes the time of use only if the recorded one is this old, or the period needs it.
const USE_RESOLUTION: u64 = 60 * SECOND;
/// A store keeps packs open for writing, and catalogs in memory, for this many functions.
const MAX_OPEN_FUNCTIONS: usize = 32;
/// A full cache spends at most one part in this many of its time on looking for room in vain.
const REST_PER_SEARCH: u64 = 20;
const MAX_COMPARED_SETTINGS: usize = 8;
const MIN_GROWTH: u64 = 64 << 10;

/// An entry that has been written, and that nobody finds until it is published.
#[derive(Debug)]
pub struct Unpublished {
    writer: Arc<Mutex<Writer>>,
    item: Item,
    end: u64,
}

impl Unpublished {
    pub fn publish(&self) -> io::Result<()> {
        lock(&self.writer).publish(self.item, self.end)
    }
}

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
        let limit = limit_of(limit, snapshot.get(Word::Limit));
        Ok(Self { bytes: Usage::measure(root)?.bytes, limit, totals: snapshot.totals() })
    }
}

/// What a store is writing for one function.
#[derive(Debug, Default)]
struct Output {
    writer: Option<Arc<Mutex<Writer>>>,
    written: u64,
    /// After a refusal, no room is looked for until this time.
    next_search: u64,
}

/// A forked child must neither use nor drop this.
#[derive(Debug)]
pub struct Store {
    directory: PathBuf,
    root: Root,
    /// Without a ledger, as on a read-only disk, entries can still be read.
    ledger: io::Result<Ledger>,
    limit: Option<u64>,
    may_map: bool,
    catalogs: Mutex<FxHashMap<u128, Arc<Mutex<Catalog>>>>,
    outputs: Mutex<FxHashMap<u128, Output>>,
}

impl Store {
    /// Opens the directory, and makes it if need be. A `limit` is remembered for stores that name
    /// none.
    pub fn create(directory: &Path, limit: Option<u64>) -> io::Result<Self> {
        Ok(Self::over(directory, Root::open(directory, true)?, limit))
    }

    /// Opens the directory, or returns `None` if it holds no cache of this user's.
    pub fn open(directory: &Path) -> io::Result<Option<Self>> {
        let root = unless_missing(Root::open(directory, false))?;
        Ok(root.map(|root| Self::over(directory, root, None)))
    }

    fn over(directory: &Path, root: Root, limit: Option<u64>) -> Self {
        let ledger = Ledger::open(&root).and_then(|ledger| {
            limit.map_or(Ok(()), |limit| ledger.set(Word::Limit, limit))?;
            Ok(ledger)
        });
        let (directory, may_map) = (directory.into(), root.is_local());
        let (catalogs, outputs) = Default::default();
        Self { directory, root, ledger, limit, may_map, catalogs, outputs }
    }

    /// Evicts the least recently used packs, if the directory was filled under a higher limit.
    /// Returns how many bytes that freed.
    pub fn shrink_to_limit(&self) -> io::Result<u64> {
        self.room()?.shrink_to_limit()
    }

    /// Whether somebody has deleted the directory or its ledger. It must then be opened anew.
    pub fn is_deleted(&self) -> bool {
        self.ledger.as_ref().map_or_else(|_| self.root.is_deleted(), Ledger::is_deleted)
    }

    /// Looks an entry up. One whose files differ is passed over and kept, since it may be right
    /// for another node that shares the directory.
    pub fn find(&self, key: Key, access: Access) -> Option<Found> {
        let catalog = self.catalog(key.function);
        let known = lock(&catalog).count();
        self.find_in(&catalog, key, access, 0).or_else(|| {
            let is_of_use = {
                let mut catalog = lock(&catalog);
                catalog.refresh(&self.root, key.function).is_ok() && !catalog.is_mostly_deleted()
            };
            if !is_of_use {
                lock(&self.catalogs).remove(&key.function);
            }
            self.find_in(&catalog, key, access, known)
        })
    }

    /// Adds to the counters that `potluck top` shows.
    pub fn count(&self, more: Totals) {
        if let Ok(ledger) = &self.ledger {
            let _ = ledger.add(more);
        }
    }

    /// Says that this store is computing `key`, until [`Self::release`] or the end of its process.
    /// If another already is, this returns the id that its process has on its own machine.
    pub fn claim(&self, key: Key) -> Option<u32> {
        self.ledger.as_ref().ok()?.claim(key)
    }

    /// If the entry `is_pending`, which is to say written but not published, the claim stays, and
    /// only gives zero for its process from now on.
    pub fn release(&self, key: Key, is_pending: bool) {
        if let Ok(ledger) = &self.ledger {
            ledger.release(key, is_pending);
        }
    }

    /// Writes an entry, or returns `None` if the limit leaves no room for it.
    pub fn put(&self, key: Key, about: &About, entry: &Encoded) -> io::Result<Option<Unpublished>> {
        let (room, size) = (self.room()?, entry.max_size());
        let mut outputs = lock(&self.outputs);
        if outputs.len() >= MAX_OPEN_FUNCTIONS && !outputs.contains_key(&key.function) {
            outputs.clear();
        }
        let output = outputs.entry(key.function).or_default();
        let mut writer = output.writer_with_room(&room, key, size, about)?;
        if writer.is_none() && size < room.limit && room.note_refusal(key, size)? {
            output.next_search = 0;
            writer = output.writer_with_room(&room, key, size, about)?;
        }
        let Some(writer) = writer else { return Ok(None) };
        let (item, end) = lock(&writer).append(key, entry)?;
        output.written += size;
        Ok(Some(Unpublished { writer, item, end }))
    }

    pub fn summary(&self) -> io::Result<Summary> {
        Summary::read(&self.root, self.limit)
    }

    /// The functions that have entries, the most recently used first.
    pub fn functions(&self) -> io::Result<Vec<Function>> {
        let usage = Usage::measure(&self.root)?;
        let mut all: Vec<_> =
            usage.functions.iter().map(|it| Function::describe(&self.root, it)).collect();
        all.sort_by_key(|function| std::cmp::Reverse(function.last_used));
        Ok(all)
    }

    /// If the function has no folder, this describes its most recently used other settings.
    pub fn other_settings(&self, function: u128) -> Vec<About> {
        let all = self.root.functions().ok().filter(|all| !all.contains(&function));
        let others = all.into_iter().flatten().filter(|&other| other as u32 == function as u32);
        let mut others: Vec<_> =
            others.filter_map(|other| FunctionUsage::measure(&self.root, other).ok()).collect();
        others.sort_by_key(|other| std::cmp::Reverse(other.last_used()));
        let recent = others.iter().take(MAX_COMPARED_SETTINGS);
        recent.filter_map(|other| About::read(&self.root, other.digest)).collect()
    }

    /// Deletes the entries of a function.
    pub fn clear(&self, function: u128) -> io::Result<()> {
        directory::remove_folder(&self.root.path(&folder_name(function)))
    }

    /// Deletes the folders of earlier formats, and returns how many bytes they took.
    pub fn clear_old_formats(directory: &Path) -> io::Result<u64> {
        let clear = |folder: PathBuf| {
            let bytes = tree_bytes(&folder);
            directory::remove_folder(&folder).map(|()| bytes)
        };
        directory::old_folders(directory).map(clear).sum()
    }

    fn room(&self) -> io::Result<Room<'_>> {
        let ledger = self.ledger.as_ref();
        let ledger = ledger.map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
        let limit = limit_of(self.limit, ledger.get(Word::Limit));
        Ok(Room { directory: &self.directory, root: &self.root, ledger, limit })
    }

    fn catalog(&self, function: u128) -> Arc<Mutex<Catalog>> {
        let mut catalogs = lock(&self.catalogs);
        if catalogs.len() >= MAX_OPEN_FUNCTIONS && !catalogs.contains_key(&function) {
            catalogs.clear();
        }
        catalogs.entry(function).or_default().clone()
    }

    /// Tries the key's entries from the place `first` on. The catalog is not locked while one is
    /// read, because checking a large one takes long.
    fn find_in(
        &self,
        catalog: &Mutex<Catalog>,
        key: Key,
        access: Access,
        first: usize,
    ) -> Option<Found> {
        let candidates: Vec<_> = {
            let catalog = lock(catalog);
            let places = catalog.candidates(key.hash()).take_while(|&at| at >= first);
            places.map(|at| (at, catalog.place_of(at))).collect()
        };
        candidates.into_iter().find_map(|(at, mut place)| {
            let found = place.read(&self.root, key, access, self.may_map).ok();
            let mut catalog = lock(catalog);
            let (name, pack) = (place.name, catalog.remember(at, place));
            pack.current_lead += if found.is_some() { 1 } else { -1 };
            // A pack that is mostly out of date is left to become idle, and so to give way.
            if found.is_some() && pack.current_lead >= 0 {
                pack.used = self.note_use(name, pack.used);
            }
            found
        })
    }

    /// Records that a pack is in use, unless that was done lately. Returns when it was last done.
    fn note_use(&self, name: PackName, noted: u64) -> u64 {
        let Ok(ledger) = &self.ledger else { return noted };
        let (now, period_began) = (now(), ledger.get(Word::Period));
        let is_before_period = |used: u64| (used.saturating_add(1)..=now).contains(&period_began);
        if !is_before_period(noted) && now.abs_diff(noted) < USE_RESOLUTION {
            return noted;
        }
        let used = self.root.path(&name.index()).metadata();
        if used.is_ok_and(|index| is_before_period(directory::modified(&index)))
            && let Ok(snapshot) = ledger.read()
        {
            let mut period = snapshot.period();
            period.note_first_use();
            let _ = ledger.update_period(&snapshot.period(), &period);
        }
        let times = directory::timestamps(now);
        let _ =
            rustix::fs::utimensat(&self.root.0, name.index(), &times, AtFlags::SYMLINK_NOFOLLOW);
        now
    }
}

impl Output {
    fn writer_with_room(
        &mut self,
        room: &Room,
        key: Key,
        size: u64,
        about: &About,
    ) -> io::Result<Option<Arc<Mutex<Writer>>>> {
        self.writer.take_if(|writer| !lock(writer).takes_more());
        if self.writer.as_ref().is_some_and(|writer| lock(writer).shortfall(size) == 0) {
            return Ok(self.writer.clone());
        }
        let began = now();
        if began < self.next_search {
            return Ok(None);
        }
        if self.writer.is_none() {
            self.writer = room.open_writer(key, size, about)?.map(Mutex::new).map(Arc::new);
        }
        if let Some(shared) = &self.writer {
            let mut writer = lock(shared);
            // A pack grows by an eighth of what has been written. So it grows seldom, and little of
            // its room stays unused.
            let (needed, wanted) = (writer.shortfall(size), MIN_GROWTH.max(self.written / 8));
            if needed == 0 || room.grow(key, &mut writer, needed, wanted)? {
                return Ok(Some(shared.clone()));
            }
        }
        // An entry that could never fit says nothing about the room for others.
        if size < room.limit {
            self.next_search = now() + (now().saturating_sub(began) * REST_PER_SEARCH).min(SECOND);
        }
        Ok(None)
    }
}

fn limit_of(own: Option<u64>, remembered: u64) -> u64 {
    own.or((remembered > 0).then_some(remembered)).unwrap_or(DEFAULT_LIMIT)
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
