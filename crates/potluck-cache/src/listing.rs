//! What a directory says about its functions, for people to read.

use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::directory::{ABOUT, Root, name_in};
use crate::pack::{ITEM_BYTES, Item};
use crate::usage::{FunctionUsage, PackUsage};

const MAX_ABOUT_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    pub name: String,
    /// The paths and values of the function's settings, by which two sets of them are compared.
    pub outline: Vec<(String, String)>,
}

impl About {
    pub(crate) fn read(root: &Root, function: u128) -> Option<Self> {
        let file = root.open_file(&name_in(function, ABOUT), OFlags::RDONLY).ok()?;
        let mut bytes = Vec::new();
        file.take(MAX_ABOUT_BYTES).read_to_end(&mut bytes).ok()?;
        postcard::from_bytes(&bytes).ok()
    }

    pub(crate) fn bytes(&self) -> io::Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(io::Error::other)
    }

    /// Writers that race write the same bytes.
    pub(crate) fn write(&self, root: &Root, function: u128) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE;
        root.open_file(&name_in(function, ABOUT), flags)?.write_all(&self.bytes()?)
    }
}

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

impl Function {
    pub(crate) fn describe(root: &Root, usage: &FunctionUsage) -> Self {
        Self {
            digest: usage.digest,
            name: About::read(root, usage.digest).unwrap_or_default().name,
            entries: usage.packs.iter().map(|pack| entries_in(root, pack)).sum(),
            bytes: usage.bytes,
            last_used: usage.last_used(),
        }
    }
}

fn entries_in(root: &Root, pack: &PackUsage) -> u64 {
    let (mut last, Some(others)) = ([0; ITEM_BYTES as usize], pack.items.checked_sub(1)) else {
        return 0;
    };
    let index = root.open_file(&pack.name.index(), OFlags::RDONLY);
    let _ = index.and_then(|index| index.read_exact_at(&mut last, others * ITEM_BYTES));
    others + u64::from(Item::all_in(&last).ne([Item::END]))
}
