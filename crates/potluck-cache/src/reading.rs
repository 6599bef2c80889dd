//! Reads one entry from its pack, and checks it.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{AtFlags, OFlags};

use crate::directory::{BLOCK, PackName, Root};
use crate::entry::Layout;
use crate::memory::PackView;
use crate::stamp::time_of_change;
use crate::{EntryMemory, Key, Stamp, damaged};

/// What the reader will do with an entry's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadAndWrite,
}

/// An entry that is whole, and whose files are unchanged.
#[derive(Debug)]
pub struct Found {
    pub layout: Layout,
    pub memory: EntryMemory,
}

/// Where an entry lies, and what this process has learned by reading it.
pub struct Place {
    pub name: PackName,
    pub start: u64,
    /// When the pack had last been changed at the time that this process checked the entry's sum.
    pub checked: i64,
    pub view: Option<Arc<PackView>>,
}

impl Place {
    pub fn read(
        &mut self,
        root: &Root,
        key: Key,
        access: Access,
        may_map: bool,
    ) -> io::Result<Found> {
        let viewed = (access == Access::Read && may_map).then(|| self.through_view(root));
        let (found, changed) = match viewed.transpose()?.flatten() {
            Some(viewed) => viewed,
            None => self.own_copy(root, may_map)?,
        };
        // Checking a mapped entry would read all of it, so that is done once while its pack stays
        // as it is.
        if !(found.memory.is_mapped() && self.checked == changed) {
            if !found.layout.is_whole(key, found.memory.bytes()) {
                return Err(damaged());
            }
            self.checked = changed;
        }
        Ok(found)
    }

    /// The entry, and the time of the pack's last change.
    fn own_copy(&self, root: &Root, may_map: bool) -> io::Result<(Found, i64)> {
        let pack = root.open_file(&self.name.pack(), OFlags::RDONLY)?;
        let file = rustix::fs::fstat(&pack)?;
        let (start, length) = (self.start, file.st_size as u64);
        let rest = length.checked_sub(start).ok_or_else(damaged)?;
        let mut first = vec![0; rest.min(BLOCK) as usize];
        pack.read_exact_at(&mut first, start)?;
        let head_end = Layout::head_end(&first)?;
        if head_end > first.len() && head_end as u64 <= rest {
            first.resize(head_end, 0);
            pack.read_exact_at(&mut first, start)?;
        }
        let layout = current_layout(&first, start, length)?;
        let memory = EntryMemory::load(&pack, (start, layout.size), &first, may_map)?;
        Ok((Found { layout, memory }, time_of_change(&file)))
    }

    /// Reads the entry through a mapping of the whole pack. Returns `None` if the pack cannot be
    /// mapped.
    fn through_view(&mut self, root: &Root) -> io::Result<Option<(Found, i64)>> {
        let name = self.name.pack();
        let file = rustix::fs::statat(&root.0, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (start, length) = (self.start, file.st_size as u64);
        self.view.take_if(|view| (view.bytes().len() as u64) < length);
        if self.view.is_none() {
            let pack = root.open_file(&name, OFlags::RDONLY)?;
            self.view = PackView::of(&pack, length).map(Arc::new);
        }
        let Some(view) = self.view.clone() else { return Ok(None) };
        let bytes = view.bytes().get(start as usize..length as usize).ok_or_else(damaged)?;
        let layout = current_layout(bytes, start, length)?;
        let memory = EntryMemory::view(view, (start, layout.size));
        Ok(Some((Found { layout, memory }, time_of_change(&file))))
    }
}

fn current_layout(bytes: &[u8], start: u64, pack_size: u64) -> io::Result<Layout> {
    let layout = Layout::parse(bytes, start, pack_size)?;
    let is_current = layout.head.files.iter().all(Stamp::is_current);
    if is_current { Ok(layout) } else { Err(ErrorKind::NotFound.into()) }
}
