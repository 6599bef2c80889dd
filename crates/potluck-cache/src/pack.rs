//! A pack's two files, and the one writer that appends to them. Numbers are little-endian.
//!
//! | `NAME.pack` | |
//! |---|---|
//! | 8 | `PLKPACK2` |
//! | 8 + 8 | where the published entries end, and the complement of that number |
//! | | the [entries](crate::entry), and then room that the writer has reserved |
//!
//! `NAME.index` has twelve bytes for each published entry: a half of its key, and where it begins.
//! Twelve zeros say that the pack is complete. The index's time of modification is the time at
//! which the pack was last used.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;

use potluck_shm::Uninherited;
use rustix::fs::{FlockOperation, OFlags};

use crate::directory::{BLOCK, PackName, Root, timestamps};
use crate::entry::Encoded;
use crate::{Key, damaged, now};

const MAGIC: &[u8; 8] = b"PLKPACK2";
const HEADER: u64 = 24;
pub const ITEM_BYTES: u64 = 12;

/// One line of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub hash: u64,
    pub start: u32,
}

impl Item {
    pub const END: Self = Self { hash: 0, start: 0 };

    /// An item that is only partly written is left out.
    pub fn all_in(index: &[u8]) -> impl Iterator<Item = Self> {
        index.as_chunks::<{ ITEM_BYTES as usize }>().0.iter().map(|&[hash @ .., a, b, c, d]| Self {
            hash: u64::from_le_bytes(hash),
            start: u32::from_le_bytes([a, b, c, d]),
        })
    }

    fn bytes(self) -> Vec<u8> {
        [&self.hash.to_le_bytes()[..], &self.start.to_le_bytes()].concat()
    }
}

/// Holds a lock on its pack, which ends with its process. Dropping it frees the unused room.
#[derive(Debug)]
pub(crate) struct Writer {
    pack: Uninherited,
    index: Uninherited,
    published_end: u64,
    end: u64,
    /// The length of the pack's file.
    reserved: u64,
    index_end: u64,
    /// What this writer's entries add to the index, once they are all published.
    index_growth: u64,
    /// A pack takes no entry that would begin past this.
    full_size: u64,
}

impl Writer {
    pub fn create(root: &Root, name: PackName, full_size: u64) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let pack = locked(root.hold_file(&name.pack(), flags)?)?;
        write_at(&pack, &[&header_for(HEADER)], 0)?;
        Ok(Self::over(
            [pack, root.hold_file(&name.index(), flags)?],
            [HEADER, 0],
            HEADER,
            full_size,
        ))
    }

    /// Takes over a pack that is not complete and has no writer.
    pub fn adopt(root: &Root, name: PackName, full_size: u64) -> io::Result<Self> {
        // A new pack gets its index only after its first writer has locked it.
        let index = root.hold_file(&name.index(), OFlags::RDWR)?;
        let pack = locked(root.hold_file(&name.pack(), OFlags::RDWR)?)?;
        let (length, index_end) = (length_of(&pack)?, length_of(&index)?);
        let (mut header, mut last) = ([0; HEADER as usize], [1; ITEM_BYTES as usize]);
        rustix::io::pread(&pack, &mut header, 0)?;
        rustix::io::pread(&index, &mut last, index_end.saturating_sub(ITEM_BYTES))?;
        let end = u64::from_le_bytes(header.as_chunks().0[1]);
        // The file will be cut where the header says, and others may have it mapped. So the header
        // must be intact.
        let is_sound = header[..] == header_for(end) && (HEADER..=length).contains(&end);
        if !is_sound || index_end % ITEM_BYTES != 0 || Item::all_in(&last).eq([Item::END]) {
            return Err(damaged());
        }
        Ok(Self::over([pack, index], [length, index_end], end, full_size))
    }

    fn over(files: [Uninherited; 2], lengths: [u64; 2], end: u64, full_size: u64) -> Self {
        let ([pack, index], [reserved, index_end]) = (files, lengths);
        Self {
            pack,
            index,
            published_end: end,
            end,
            reserved,
            index_end,
            index_growth: 0,
            full_size,
        }
    }

    /// Whether the pack is not full, and nobody has deleted it or changed its length.
    pub fn takes_more(&self) -> bool {
        self.end < self.full_size && self.is_intact()
    }

    fn is_intact(&self) -> bool {
        let has_length = |file, length| {
            rustix::fs::fstat(file).is_ok_and(|it| it.st_nlink > 0 && it.st_size as u64 == length)
        };
        has_length(&self.pack, self.reserved) && has_length(&self.index, self.index_end)
    }

    /// How much longer the pack must be to take an entry of this size. The index grows without
    /// asking for room, so as much stays unused in the pack.
    pub fn shortfall(&self, size: u64) -> u64 {
        (self.end + size + self.index_growth + 2 * ITEM_BYTES).saturating_sub(self.reserved)
    }

    /// How much more room the pack could use.
    pub fn unreserved(&self) -> u64 {
        self.full_size.saturating_sub(self.reserved)
    }

    /// Lengthens the pack, and keeps that only if `is_allowed` then agrees. So of two writers that
    /// race for the same room, at least one sees the other.
    pub fn reserve(
        &mut self,
        more: u64,
        is_allowed: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<bool> {
        let length = (self.reserved + more).next_multiple_of(BLOCK);
        rustix::fs::ftruncate(&self.pack, length)?;
        let outcome = is_allowed();
        match outcome {
            Ok(true) => self.reserved = length,
            _ => rustix::fs::ftruncate(&self.pack, self.reserved)?,
        }
        outcome
    }

    /// Nobody finds the entry until its item is published.
    pub fn append(&mut self, key: Key, entry: &Encoded) -> io::Result<(Item, u64)> {
        let item =
            Item { hash: key.hash(), start: u32::try_from(self.end).map_err(|_| damaged())? };
        self.end = entry.write(key, self.end, |pieces| write_at(&self.pack, pieces, self.end))?;
        self.index_growth += ITEM_BYTES;
        Ok((item, self.end))
    }

    /// `end` is where the entry ends.
    pub fn publish(&mut self, item: Item, end: u64) -> io::Result<()> {
        if end > self.published_end {
            write_at(&self.pack, &[&header_for(end)], 0)?;
            self.published_end = end;
        }
        self.index_end = write_at(&self.index, &[&item.bytes()], self.index_end)?;
        // The kernel's own date for the write may be some milliseconds behind.
        Ok(rustix::fs::futimens(&self.index, &timestamps(now()))?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.is_intact() {
            return;
        }
        if self.published_end < self.reserved {
            let _ = rustix::fs::ftruncate(&self.pack, self.published_end);
        }
        if self.published_end >= self.full_size {
            let _ = write_at(&self.index, &[&Item::END.bytes()], self.index_end);
        }
    }
}

fn locked(pack: Uninherited) -> io::Result<Uninherited> {
    rustix::fs::flock(&pack, FlockOperation::NonBlockingLockExclusive)?;
    Ok(pack)
}

fn header_for(end: u64) -> Vec<u8> {
    [*MAGIC, end.to_le_bytes(), (!end).to_le_bytes()].concat()
}

fn length_of(file: impl AsFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

/// Returns where the pieces end.
fn write_at(file: impl AsFd, pieces: &[&[u8]], mut at: u64) -> io::Result<u64> {
    let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
    let mut rest = &mut slices[..];
    IoSlice::advance_slices(&mut rest, 0);
    while !rest.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwritev(&file, rest, at))? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => {
                IoSlice::advance_slices(&mut rest, written);
                at += written as u64;
            }
        }
    }
    Ok(at)
}
