//! The layout of a block: some rows, stored column by column.
//!
//! ```text
//! header length (u32, little-endian) | header (postcard) | column 0 | column 1 | ...
//! ```
//!
//! Each column starts on a 64-byte boundary. Offsets are never stored: they are
//! derived from the header with checked arithmetic.

use std::ops::Range;

use potluck_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::View;
use crate::allocator::ALIGNMENT;

pub const MAX_HEADER_BYTES: usize = 64 << 20;
const PREFIX: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Column {
    /// Every row has this many bytes.
    Dense(u64),
    /// The length of each row.
    Ragged(Vec<u64>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub rows: u32,
    /// What the columns mean, as the bytes of a `potluck_schema::Schema`.
    #[serde(with = "serde_bytes")]
    pub schema: Vec<u8>,
    pub columns: Vec<Column>,
}

/// A valid header, and where it puts each row.
#[derive(Debug)]
pub struct Layout {
    header: Header,
    encoded: Vec<u8>,
    /// For each column, its start and then, if it is ragged, the end of each row.
    bounds: Vec<Vec<usize>>,
    size: usize,
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::internal(format!("malformed block header: {why}"))
}

impl Layout {
    pub fn new(header: Header) -> Result<Self> {
        let encoded = postcard::to_stdvec(&header).map_err(malformed)?;
        if encoded.len() > MAX_HEADER_BYTES {
            return Err(Error::invalid(format!(
                "describing these samples takes {} bytes; the limit is {MAX_HEADER_BYTES}",
                encoded.len()
            )));
        }
        Self::place(header, encoded)
    }

    /// Parses the header of a block of `block_len` bytes, which `read(at, into)` supplies.
    pub fn parse(block_len: usize, read: impl Fn(usize, &mut [u8]) -> Result<()>) -> Result<Self> {
        let mut prefix = [0; PREFIX];
        read(0, &mut prefix)?;
        let len = u32::from_le_bytes(prefix) as usize;
        if len > MAX_HEADER_BYTES || PREFIX + len > block_len {
            return Err(malformed(format!("it claims {len} bytes")));
        }
        let mut encoded = vec![0; len];
        read(PREFIX, &mut encoded)?;
        let layout = Self::place(postcard::from_bytes(&encoded).map_err(malformed)?, encoded)?;
        if layout.size > block_len {
            return Err(malformed(format!("it needs {} bytes of {block_len}", layout.size)));
        }
        Ok(layout)
    }

    pub fn read(block: &View) -> Result<Self> {
        Self::parse(block.len(), |at, into| block.read(at, into))
    }

    fn place(header: Header, encoded: Vec<u8>) -> Result<Self> {
        let overflow = || malformed("its sizes overflow");
        let mut end = (PREFIX + encoded.len()) as u64;
        let mut bounds = Vec::with_capacity(header.columns.len());
        for column in &header.columns {
            end = end.checked_next_multiple_of(ALIGNMENT).ok_or_else(overflow)?;
            let mut edges = vec![end as usize];
            match column {
                Column::Dense(row_bytes) => {
                    let len = row_bytes.checked_mul(header.rows.into());
                    end = len.and_then(|len| end.checked_add(len)).ok_or_else(overflow)?;
                }
                Column::Ragged(lengths) if lengths.len() == header.rows as usize => {
                    for len in lengths {
                        end = end.checked_add(*len).ok_or_else(overflow)?;
                        edges.push(end as usize);
                    }
                }
                Column::Ragged(_) => return Err(malformed("a column has the wrong row count")),
            }
            bounds.push(edges);
        }
        let size = usize::try_from(end).map_err(|_| overflow())?;
        Ok(Self { header, encoded, bounds, size })
    }

    /// Writes the header. The caller fills the columns.
    pub fn write(&self, block: &View) -> Result<()> {
        block.write(0, &(self.encoded.len() as u32).to_le_bytes())?;
        block.write(PREFIX, &self.encoded)
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The bytes that the whole block takes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where each column starts.
    pub fn starts(&self) -> impl Iterator<Item = usize> {
        self.bounds.iter().map(|edges| edges[0])
    }

    /// The bytes of some consecutive rows of a column, if the block has them.
    pub fn span(&self, column: usize, rows: Range<u32>) -> Option<Range<usize>> {
        if rows.start > rows.end || rows.end > self.header.rows {
            return None;
        }
        let edges = self.bounds.get(column)?;
        let edge = |row: u32| match self.header.columns[column] {
            Column::Dense(row_bytes) => edges[0] + row_bytes as usize * row as usize,
            Column::Ragged(_) => edges[row as usize],
        };
        Some(edge(rows.start)..edge(rows.end))
    }
}
