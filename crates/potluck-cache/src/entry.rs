//! The stored format of an entry, version 1. Numbers are little-endian.
//!
//! | bytes | |
//! |---|---|
//! | 8 | `PLKCACHE` |
//! | 4 | the version |
//! | 4 | the length of the index |
//! | 8 | the XXH3 checksum of the index |
//! | | the [`Index`], in postcard's encoding |
//! | | the parts, one after the other |
//! | 8 | the XXH3 checksum of the parts, seeded with that of the index |

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Key, Stamp};

/// Entries of another version live in another folder, so releases can share a directory.
pub const VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"PLKCACHE";
const PREFIX: usize = 24;
const TRAILER: usize = 8;
const MAX_INDEX: usize = 64 << 20;
/// A part is hashed in pieces of this size, each seeded with the checksum so far. A reader can
/// then hash each piece while it is still in the CPU's cache.
const PIECE: usize = 256 << 10;

/// All that an entry says about its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub key: Key,
    /// The function's name, for listings.
    pub name: String,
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
    seed: u64,
    parts: &'a [&'a [u8]],
}

impl<'a> Encoded<'a> {
    /// `index.lengths` must be the lengths of `parts`.
    pub fn new(index: &Index, parts: &'a [&'a [u8]]) -> io::Result<Self> {
        let index = postcard::to_stdvec(index).map_err(io::Error::other)?;
        if index.len() > MAX_INDEX {
            return Err(io::Error::other("one call read too many files to keep track of"));
        }
        let seed = xxh3_64(&index);
        let length = (index.len() as u32).to_le_bytes();
        let head = [&MAGIC[..], &VERSION.to_le_bytes(), &length, &seed.to_le_bytes(), &index];
        Ok(Self { head: head.concat(), seed, parts })
    }

    pub fn size(&self) -> u64 {
        (self.head.len() + self.parts.iter().map(|part| part.len()).sum::<usize>() + TRAILER) as u64
    }

    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        let pieces = self.parts.iter().flat_map(|part| part.chunks(PIECE));
        let checksum = pieces.fold(self.seed, |seed, piece| xxh3_64_with_seed(piece, seed));
        let trailer = checksum.to_le_bytes();
        let all = [&self.head[..]].into_iter().chain(self.parts.iter().copied());
        let mut slices: Vec<_> = all.chain([&trailer[..]]).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match out.write_vectored(rest) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// An entry whose index has been read and checked, and whose parts have not.
pub struct Reader<R> {
    source: R,
    seed: u64,
    index: Index,
}

impl<R: Read> Reader<R> {
    /// `size` is the length of the whole entry. The index's lengths are known to add up to it.
    pub fn open(mut source: R, size: u64) -> io::Result<Self> {
        let magic: [u8; 8] = take(&mut source)?;
        let version = u32::from_le_bytes(take(&mut source)?);
        let length = u32::from_le_bytes(take(&mut source)?) as usize;
        let seed = u64::from_le_bytes(take(&mut source)?);
        if &magic != MAGIC || version != VERSION || length > MAX_INDEX {
            return Err(damaged());
        }
        let rest = size.checked_sub((PREFIX + length + TRAILER) as u64).ok_or_else(damaged)?;
        let mut bytes = vec![0; length];
        source.read_exact(&mut bytes)?;
        if xxh3_64(&bytes) != seed {
            return Err(damaged());
        }
        let index: Index = postcard::from_bytes(&bytes).map_err(|_| damaged())?;
        match index.lengths.iter().try_fold(rest, |rest, &length| rest.checked_sub(length)) {
            Some(0) => Ok(Self { source, seed, index }),
            _ => Err(damaged()),
        }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Fills `parts`, which have the index's lengths. After an error they hold nothing of use.
    pub fn read_into(mut self, parts: &mut [&mut [u8]]) -> io::Result<Index> {
        if !parts.iter().map(|part| part.len() as u64).eq(self.index.lengths.iter().copied()) {
            return Err(ErrorKind::InvalidInput.into());
        }
        let mut checksum = self.seed;
        for piece in parts.iter_mut().flat_map(|part| part.chunks_mut(PIECE)) {
            self.source.read_exact(piece)?;
            checksum = xxh3_64_with_seed(piece, checksum);
        }
        let is_whole = u64::from_le_bytes(take(&mut self.source)?) == checksum;
        if is_whole { Ok(self.index) } else { Err(damaged()) }
    }
}

fn take<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn damaged() -> io::Error {
    ErrorKind::InvalidData.into()
}
