//! Finds room for new entries within the limit.

use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::directory::{self, BLOCK, LEDGER, OVERFLOWS, PackName, Root, disk_size, folder_name};
use crate::eviction::{self, Request};
use crate::ledger::{Ledger, Word};
use crate::pack::Writer;
use crate::period::Period;
use crate::usage::{FunctionUsage, PackUsage, Usage, tree_bytes};
use crate::{About, Key, now};

/// Packs are evicted whole, so a full cache has about this many.
const PACKS_IN_LIMIT: u64 = 32;
const MIN_PACK_BYTES: u64 = 64 << 10;
const MAX_PACK_BYTES: u64 = 1 << 30;
/// Each function with each set of settings takes a few files, however small its entries are. So
/// past this many, the least recently used of the smaller half gives way.
const MAX_FUNCTIONS: usize = 512;
/// This much is kept back, because an index or a folder grows by whole blocks.
const MARGIN: u64 = 2 * BLOCK;
/// What a new pack takes before it holds an entry.
const EMPTY_PACK: u64 = 2 * BLOCK;
/// The cache leaves this much of a disk to checkpoints and logs, or a twentieth of a small one.
const SPARE_DISK: u64 = 1 << 30;

/// One attempt to make room, which measures the directory afresh.
pub struct Room<'a> {
    pub directory: &'a Path,
    pub root: &'a Root,
    pub ledger: &'a Ledger,
    pub limit: u64,
}

impl Room<'_> {
    /// A writer for a pack of the function's, or `None` if there is no room for `size` bytes.
    pub fn open_writer(&self, key: Key, size: u64, about: &About) -> io::Result<Option<Writer>> {
        let function = key.function;
        let own = FunctionUsage::measure(self.root, function).ok();
        let packs = own.iter().flat_map(|own| &own.packs);
        if let Some(adopted) = packs.filter_map(|pack| self.adopt(pack)).find(Writer::takes_more) {
            return Ok(Some(adopted));
        }
        let folder = if own.is_some() { 0 } else { BLOCK + disk_size(about.bytes()?.len() as u64) };
        if self.free_bytes(key, folder + EMPTY_PACK + disk_size(size))?.is_none() {
            return Ok(None);
        }
        if own.is_none() {
            self.limit_functions()?;
        }
        match rustix::fs::mkdirat(&self.root.0, folder_name(function), Mode::RWXU) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let name = PackName { function, number: now() };
        let made = Writer::create(self.root, name, self.pack_bytes());
        match made.and_then(|writer| about.write(self.root, function).map(|()| writer)) {
            // Another process has deleted the folder meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // Other writers may have found the same room free, and begun packs of their own. Each
            // measures again once its files exist, so the last of them sees all the others.
            Ok(_) if !self.is_within_limit()? => {
                self.root.remove_pack(name);
                Ok(None)
            }
            made => made.map(Some),
        }
    }

    /// Lengthens a pack by `needed` bytes, and by up to `wanted` if there is plenty of room.
    pub fn grow(
        &self,
        key: Key,
        writer: &mut Writer,
        needed: u64,
        wanted: u64,
    ) -> io::Result<bool> {
        // Writers that race for the last room may all step back, and then try again.
        for _ in 0..3 {
            let Some(free) = self.free_bytes(key, disk_size(needed))? else { break };
            let more = wanted.min(free / 8).min(writer.unreserved()).max(needed);
            self.check_disk(more)?;
            if writer.reserve(more, || self.is_within_limit())? {
                let _ = self.root.remove(&directory::name_in(key.function, OVERFLOWS));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Notes that an entry found no room. Returns true if that has shown some packs to be idle.
    pub fn note_refusal(&self, key: Key, size: u64) -> io::Result<bool> {
        let before = self.ledger.read()?.period();
        let mut period = before.clone();
        let idle_before = period.note_refusal(key.hash(), size, self.limit, now());
        self.ledger.update_period(&before, &period)?;
        idle_before.map_or(Ok(false), |time| self.ledger.set(Word::IdleBefore, time).map(|()| true))
    }

    /// Evicts the least recently used packs until the limit holds. Returns the bytes freed.
    pub fn shrink_to_limit(&self) -> io::Result<u64> {
        let before = self.size()?;
        if before <= self.limit {
            return Ok(0);
        }
        let usage = self.reclaim(Usage::measure(self.root)?)?;
        if let Some(excess @ 1..) = usage.bytes.checked_sub(self.limit) {
            let chosen = eviction::enough_of(usage.packs().collect(), excess);
            self.evict(chosen.unwrap_or_else(|| usage.packs().collect()));
        }
        Ok(before.saturating_sub(self.size()?))
    }

    pub fn size(&self) -> io::Result<u64> {
        Ok(Usage::measure(self.root)?.bytes.saturating_add(self.old_bytes()?))
    }

    fn is_within_limit(&self) -> io::Result<bool> {
        Ok(self.size()?.saturating_add(MARGIN) <= self.limit)
    }

    /// How many bytes are free, once packs have given way to make that at least `needed`.
    fn free_bytes(&self, key: Key, needed: u64) -> io::Result<Option<u64>> {
        let free = |used: u64| self.limit.saturating_sub(used.saturating_add(MARGIN));
        let usage = Usage::measure(self.root)?;
        let free_now = free(usage.bytes.saturating_add(self.old_bytes()?));
        if free_now >= needed || needed > self.limit {
            return Ok((free_now >= needed).then_some(free_now));
        }
        let usage = self.reclaim(usage)?;
        let shortfall = (usage.bytes.saturating_add(needed + MARGIN)).saturating_sub(self.limit);
        if shortfall == 0 {
            return Ok(Some(free(usage.bytes)));
        }
        let (limit, idle_before) = (self.limit, self.ledger.idle_before());
        let request = Request { function: key.function, shortfall, limit, idle_before, now: now() };
        let Some(chosen) = eviction::choose(&usage, &request) else {
            let overflows = directory::name_in(key.function, OVERFLOWS);
            let _ = self.root.open_file(&overflows, OFlags::WRONLY | OFlags::CREATE);
            return Ok(None);
        };
        if usage.functions.iter().all(|function| function.digest != key.function) {
            // If the new function has replaced the others, a period from now on shows that soonest.
            self.ledger.update_period(&self.ledger.read()?.period(), &Period::first_at(now()))?;
        }
        self.evict(chosen);
        Ok(Some(free(Usage::measure(self.root)?.bytes)))
    }

    /// Frees what holds no entry of this format: old folders, and room that dead writers reserved.
    fn reclaim(&self, usage: Usage) -> io::Result<Usage> {
        directory::old_folders(self.directory).try_for_each(|it| directory::remove_folder(&it))?;
        // A writer gives back the unused room in its pack when it is dropped.
        let adopted = usage.packs().filter_map(|pack| self.adopt(pack)).count();
        if adopted == 0 { Ok(usage) } else { Usage::measure(self.root) }
    }

    fn adopt(&self, pack: &PackUsage) -> Option<Writer> {
        Writer::adopt(self.root, pack.name, self.pack_bytes()).ok()
    }

    fn evict(&self, packs: Vec<&PackUsage>) {
        packs.into_iter().for_each(|pack| self.root.remove_pack(pack.name));
    }

    fn limit_functions(&self) -> io::Result<()> {
        if self.root.functions()?.len() < MAX_FUNCTIONS {
            return Ok(());
        }
        let mut functions = Usage::measure(self.root)?.functions;
        functions.sort_by_key(|function| (function.bytes, function.last_used()));
        functions.truncate(MAX_FUNCTIONS / 2);
        let oldest = functions.iter().min_by_key(|function| function.last_used());
        oldest
            .map_or(Ok(()), |it| directory::remove_folder(&self.root.path(&folder_name(it.digest))))
    }

    fn pack_bytes(&self) -> u64 {
        (self.limit / PACKS_IN_LIMIT).clamp(MIN_PACK_BYTES, MAX_PACK_BYTES)
    }

    /// An old folder has a file for each entry, so it is measured only after it has been used.
    fn old_bytes(&self) -> io::Result<u64> {
        let folders: Vec<_> = directory::old_folders(self.directory).collect();
        let files = folders.iter().flat_map(|it| [it.metadata(), it.join(LEDGER).metadata()]);
        let Some(written) = files.flatten().map(|file| directory::modified(&file)).max() else {
            return Ok(0);
        };
        if self.ledger.get(Word::OldWritten) != written {
            self.ledger.set(Word::OldBytes, folders.iter().map(|it| tree_bytes(it)).sum())?;
            self.ledger.set(Word::OldWritten, written)?;
        }
        Ok(self.ledger.get(Word::OldBytes))
    }

    fn check_disk(&self, more: u64) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(&self.root.0)?;
        let spare = SPARE_DISK.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        // A file system without a size of its own reports no blocks.
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < spare + more {
            return Err(io::Error::new(ErrorKind::StorageFull, "the disk is full, or nearly"));
        }
        Ok(())
    }
}
