//! Measures what a directory holds. There are few files, so this is quick.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::directory::{BLOCK, OVERFLOWS, PackName, Root, disk_size, folder_name, modified};
use crate::pack::ITEM_BYTES;

#[derive(Clone, Debug)]
pub struct PackUsage {
    pub name: PackName,
    pub bytes: u64,
    /// One too many if the pack is complete.
    pub items: u64,
    pub last_used: u64,
}

#[derive(Clone, Debug)]
pub struct FunctionUsage {
    pub digest: u128,
    /// Those of the packs, and of all else in the function's folder.
    pub bytes: u64,
    pub overflows: bool,
    pub packs: Vec<PackUsage>,
}

impl FunctionUsage {
    pub fn last_used(&self) -> u64 {
        self.packs.iter().map(|pack| pack.last_used).max().unwrap_or(0)
    }

    pub fn measure(root: &Root, digest: u128) -> io::Result<Self> {
        let folder = folder_name(digest);
        let mut function = Self { digest, bytes: 0, overflows: false, packs: Vec::new() };
        let mut packs = std::collections::BTreeMap::new();
        for (file, found) in root.list(&folder)? {
            let bytes = size_of(&found);
            function.bytes = function.bytes.saturating_add(bytes);
            function.overflows |= file == OVERFLOWS;
            let index = PackName::parse(digest, &file, ".index");
            if let Some(name) = index.or_else(|| PackName::parse(digest, &file, ".pack")) {
                let new = PackUsage { name, bytes: 0, items: 0, last_used: 0 };
                let pack = packs.entry(name.number).or_insert(new);
                pack.bytes = pack.bytes.saturating_add(bytes);
                pack.last_used = pack.last_used.max(index.map_or(0, |_| modified(&found)));
                pack.items += index.map_or(0, |_| found.len() / ITEM_BYTES);
            }
        }
        function.bytes = function.bytes.saturating_add(size_of(&root.path(&folder).metadata()?));
        function.packs = packs.into_values().collect();
        Ok(function)
    }
}

#[derive(Clone, Debug)]
pub struct Usage {
    /// At least as many bytes as the cache takes on disk.
    pub bytes: u64,
    pub functions: Vec<FunctionUsage>,
}

impl Usage {
    pub fn measure(root: &Root) -> io::Result<Self> {
        // A function whose folder is deleted meanwhile takes nothing.
        let measured = root.functions()?.into_iter().map(|it| FunctionUsage::measure(root, it));
        let functions: Vec<_> = measured.flatten().collect();
        let files = root.list("")?.filter(|(_, found)| !found.is_dir());
        let own = BLOCK + size_of(&root.path("").metadata()?);
        let sizes = files.map(|(_, found)| size_of(&found));
        let bytes = sizes.chain(functions.iter().map(|it| it.bytes)).fold(own, u64::saturating_add);
        Ok(Self { bytes, functions })
    }

    pub fn packs(&self) -> impl Iterator<Item = &PackUsage> {
        self.functions.iter().flat_map(|function| &function.packs)
    }
}

/// A file counts by its length, which includes the room that is reserved in it. An empty one, such
/// as a new index, counts by the block that it may soon take.
fn size_of(file: &std::fs::Metadata) -> u64 {
    disk_size(file.len().max(1))
}

/// What a folder of any form takes on disk. This looks at every file in it.
pub fn tree_bytes(path: &Path) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let inside = found.is_dir().then(|| path.read_dir().ok()).flatten().into_iter().flatten();
    found.blocks() * 512 + inside.flatten().map(|file| tree_bytes(&file.path())).sum::<u64>()
}
