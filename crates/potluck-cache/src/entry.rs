//! The stored format of an entry, version 2. Numbers are little-endian.
//!
//! | bytes | |
//! |---|---|
//! | 8 | the XXH3 checksum of the head and the parts, seeded with a half of the key |
//! | 4 | the length of the head |
//! | | the [`Head`], in postcard's encoding |
//! | | the parts. Each but the first begins at a multiple of 64 bytes in its pack |

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::{Key, Stamp, damaged};

/// Entries of another version live in another folder, so releases can share a directory.
pub const VERSION: u32 = 2;
/// Arrays are used where they lie, and vector code wants them aligned.
pub const ALIGNMENT: u64 = 64;
const PREFIX: usize = 12;
const MAX_HEAD: usize = 64 << 20;

/// All that an entry says about its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// How many nanoseconds the value took to compute.
    pub compute_time: u64,
    /// The files that the value was computed from.
    pub files: Vec<Stamp>,
    /// The length of each part of the value.
    pub lengths: Vec<u64>,
}

/// An entry that is ready to be written.
pub struct Encoded<'a> {
    head: Vec<u8>,
    parts: &'a [&'a [u8]],
}

impl<'a> Encoded<'a> {
    pub fn new(compute_time: u64, files: Vec<Stamp>, parts: &'a [&'a [u8]]) -> io::Result<Self> {
        let lengths = parts.iter().map(|part| part.len() as u64).collect();
        let head = postcard::to_stdvec(&Head { compute_time, files, lengths });
        let head = head.map_err(io::Error::other)?;
        if head.len() > MAX_HEAD {
            return Err(io::Error::other("one call read too many files to keep track of"));
        }
        Ok(Self { head, parts })
    }

    /// The most bytes that the entry takes, wherever it begins.
    pub fn max_size(&self) -> u64 {
        let padding = ALIGNMENT * self.parts.len().saturating_sub(1) as u64;
        let parts: usize = self.parts.iter().map(|part| part.len()).sum();
        (PREFIX + self.head.len() + parts) as u64 + padding
    }

    /// Calls `write` with the pieces of an entry that begins at `start` in its pack.
    pub fn write<T>(&self, key: Key, start: u64, write: impl FnOnce(&[&[u8]]) -> T) -> T {
        let checksum = checksum(key, &self.head, self.parts.iter().copied()).to_le_bytes();
        let length = (self.head.len() as u32).to_le_bytes();
        let mut pieces = vec![&checksum[..], &length, &self.head];
        let mut end = start + (PREFIX + self.head.len()) as u64;
        for (number, part) in self.parts.iter().enumerate() {
            let padding = if number == 0 { 0 } else { end.next_multiple_of(ALIGNMENT) - end };
            pieces.extend([&[0; ALIGNMENT as usize][..padding as usize], part]);
            end += padding + part.len() as u64;
        }
        write(&pieces)
    }
}

/// Where the pieces of a stored entry lie, counted from its first byte. Its checksum has yet to be
/// checked, but all of it is known to lie within its pack.
#[derive(Debug)]
pub struct Layout {
    pub head: Head,
    pub parts: Vec<Range<usize>>,
    pub size: usize,
    head_end: usize,
}

impl Layout {
    /// How many of an entry's bytes [`Self::parse`] needs, given the first few of them.
    pub fn head_end(bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.get(8..).and_then(|rest| rest.first_chunk()).ok_or_else(damaged)?;
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_HEAD { Err(damaged()) } else { Ok(PREFIX + length) }
    }

    /// `bytes` begin at `start` in a pack of `pack_size` bytes.
    pub fn parse(bytes: &[u8], start: u64, pack_size: u64) -> io::Result<Self> {
        let head_end = Self::head_end(bytes)?;
        let head = bytes.get(PREFIX..head_end).ok_or_else(damaged)?;
        let head: Head = postcard::from_bytes(head).map_err(|_| damaged())?;
        let within_pack =
            |end: Option<u64>| end.filter(|end| *end <= pack_size).ok_or_else(damaged);
        let mut end = within_pack(start.checked_add(head_end as u64))?;
        let mut parts = Vec::with_capacity(head.lengths.len());
        for length in &head.lengths {
            let alignment = if parts.is_empty() { 1 } else { ALIGNMENT };
            let first = within_pack(end.checked_next_multiple_of(alignment))?;
            end = within_pack(first.checked_add(*length))?;
            parts.push((first - start) as usize..(end - start) as usize);
        }
        Ok(Self { head, parts, size: (end - start) as usize, head_end })
    }

    /// Whether `bytes`, which are all of the entry's, are those that were stored under `key`.
    pub fn is_whole(&self, key: Key, bytes: &[u8]) -> bool {
        let parts = self.parts.iter().map(|part| &bytes[part.clone()]);
        bytes.len() == self.size
            && bytes[..8] == checksum(key, &bytes[PREFIX..self.head_end], parts).to_le_bytes()
    }
}

fn checksum<'a>(key: Key, head: &[u8], parts: impl Iterator<Item = &'a [u8]>) -> u64 {
    parts.fold(XxHash3_64::oneshot_with_seed(key.seed(), head), XxHash3_64::oneshot_with_seed)
}
