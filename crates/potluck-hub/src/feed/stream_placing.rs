//! Which rows of a finite stream a block holds.

use crate::protocol::LaneName;

/// How often the feed had found a changed file at two moments. A worker may keep a file in memory
/// from its start, or open it again for each pass, so lanes must agree in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileChanges {
    pub before_workers: u32,
    pub before_pass: u32,
}

/// Only lanes with the same key use each other's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneKey {
    pub file_changes: FileChanges,
    pub name: LaneName,
}

/// Which rows of which lane a block holds.
#[derive(Clone, Copy, Debug)]
pub struct Placing {
    pub key: LaneKey,
    pub first: u64,
    pub rows: u32,
    pub is_last: bool,
}

impl Placing {
    /// A last block also answers for the rows that do not exist.
    pub fn index(&self) -> (LaneKey, u64, u64) {
        (self.key, if self.is_last { u64::MAX } else { self.end() }, self.first)
    }

    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.rows.into())
    }
}
