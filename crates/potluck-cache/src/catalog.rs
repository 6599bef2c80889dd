//! What one process knows of the entries in one function's folder.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, OFlags};

use crate::directory::{PackName, Root, folder_name};
use crate::memory::PackView;
use crate::pack::{ITEM_BYTES, Item};
use crate::reading::Place;
use crate::stamp;

/// A key has an entry for each state of its files, as on nodes with their own copies of them. Only
/// this many of the newest are tried.
const MAX_ENTRIES_PER_KEY: usize = 256;
/// An index this long would list more entries than a pack can hold.
const MAX_INDEX_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub struct Pack {
    name: PackName,
    /// When this process last noted a use of the pack.
    pub used: u64,
    /// Of the entries that this process looked at in the pack, the number of current ones minus the
    /// number of outdated ones.
    pub current_lead: i64,
    view: Option<Arc<PackView>>,
    read_bytes: u64,
    is_complete: bool,
    is_deleted: bool,
}

/// One published entry.
#[derive(Clone, Copy, Debug)]
struct Listed {
    pack: u32,
    start: u32,
    checked: i64,
    older: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Catalog {
    packs: Vec<Pack>,
    entries: Vec<Listed>,
    newest: FxHashMap<u64, u32>,
    /// The folder's inode and time of change when it was last listed. It is `None` if a later
    /// change could get the same time, and so go unnoticed.
    listed: Option<(u64, i64)>,
}

impl Catalog {
    /// The places in `entries` that may have this key, the newest first.
    pub fn candidates(&self, hash: u64) -> impl Iterator<Item = usize> {
        let newest = self.newest.get(&hash).copied();
        std::iter::successors(newest, |&at| self.entries[at as usize].older)
            .map(|at| at as usize)
            .filter(|&at| !self.packs[self.entries[at].pack as usize].is_deleted)
            .take(MAX_ENTRIES_PER_KEY)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn place_of(&self, at: usize) -> Place {
        let Listed { pack, start, checked, .. } = self.entries[at];
        let Pack { name, view, .. } = &self.packs[pack as usize];
        Place { name: *name, start: start.into(), checked, view: view.clone() }
    }

    /// Keeps what reading an entry has found out, and returns the entry's pack.
    pub fn remember(&mut self, at: usize, place: Place) -> &mut Pack {
        self.entries[at].checked = place.checked;
        let pack = &mut self.packs[self.entries[at].pack as usize];
        pack.view = place.view;
        pack
    }

    /// Reads what has been published since the last time.
    pub fn refresh(&mut self, root: &Root, function: u128) -> io::Result<()> {
        let folder = rustix::fs::statat(&root.0, folder_name(function), AtFlags::empty())?;
        let state = (folder.st_ino, stamp::time_of_change(&folder));
        if self.listed != Some(state) {
            self.listed = (stamp::rest_of_tick(state.1) == 0).then_some(state);
            self.list_packs(root, function)?;
        }
        for number in 0..self.packs.len() {
            if !(self.packs[number].is_complete || self.packs[number].is_deleted) {
                // An index that cannot be read only hides its own entries.
                let _ = self.read_index(root, number);
            }
        }
        Ok(())
    }

    /// Whether most of what it lists has been deleted, so that a new catalog would be smaller.
    pub fn is_mostly_deleted(&self) -> bool {
        let deleted = self.packs.iter().filter(|pack| pack.is_deleted);
        2 * deleted.map(|pack| pack.read_bytes / ITEM_BYTES).sum::<u64>()
            > self.entries.len() as u64
    }

    fn list_packs(&mut self, root: &Root, function: u128) -> io::Result<()> {
        let files = std::fs::read_dir(root.path(&folder_name(function)))?.flatten();
        let mut numbers: std::collections::BTreeSet<_> = files
            .filter_map(|file| PackName::parse(function, file.file_name().to_str()?, ".index"))
            .map(|name| name.number)
            .collect();
        for pack in &mut self.packs {
            pack.is_deleted = !numbers.remove(&pack.name.number);
            pack.view.take_if(|_| pack.is_deleted);
        }
        self.packs.extend(numbers.into_iter().map(|number| Pack {
            name: PackName { function, number },
            used: 0,
            current_lead: 0,
            view: None,
            read_bytes: 0,
            is_complete: false,
            is_deleted: false,
        }));
        Ok(())
    }

    fn read_index(&mut self, root: &Root, number: usize) -> io::Result<()> {
        let pack = &mut self.packs[number];
        let name = pack.name.index();
        let length = rustix::fs::statat(&root.0, &name, AtFlags::SYMLINK_NOFOLLOW)?.st_size as u64;
        if !(pack.read_bytes + ITEM_BYTES..MAX_INDEX_BYTES).contains(&length) {
            return Ok(());
        }
        let (mut index, mut bytes) = (root.open_file(&name, OFlags::RDONLY)?, Vec::new());
        index.seek(SeekFrom::Start(pack.read_bytes))?;
        index.take(length - pack.read_bytes).read_to_end(&mut bytes)?;
        for item in Item::all_in(&bytes) {
            if item == Item::END {
                pack.is_complete = true;
                break;
            }
            let older = self.newest.insert(item.hash, self.entries.len() as u32);
            self.entries.push(Listed { pack: number as u32, start: item.start, checked: 0, older });
            pack.read_bytes += ITEM_BYTES;
        }
        Ok(())
    }
}
