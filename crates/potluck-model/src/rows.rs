//! Rows on their way into shared memory, and out of it.

use std::ops::Range;

use potluck_core::{Error, Result};
use potluck_shm::block::{Column, Header, Layout};
use potluck_shm::{Allocation, Arena, OwnedArena, Region, View};

/// Some rows in the caller's memory, as one contiguous slice per column.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// What the columns mean. Only rows with equal schemas are batched together.
    pub schema: &'a [u8],
    pub count: u32,
    pub columns: &'a [&'a [u8]],
}

impl Rows<'_> {
    /// The header of a block that has `rows` rows like these.
    pub(crate) fn header(&self, rows: u32) -> Result<Header> {
        let count = u64::from(self.count);
        let dense = |column: &&[u8]| match column.len() as u64 {
            len if count > 0 && len % count == 0 => Ok(Column::Dense(len / count)),
            len => Err(Error::invalid(format!("{len} bytes do not make {count} rows"))),
        };
        let columns = self.columns.iter().map(dense).collect::<Result<_>>()?;
        Ok(Header { rows, schema: self.schema.into(), columns })
    }
}

/// A block whose columns are all dense.
#[derive(Debug)]
pub(crate) struct Block {
    view: View,
    layout: Layout,
}

impl Block {
    /// Makes a block for the caller to fill. It is valid for as long as its allocation is kept.
    pub fn create(arena: &OwnedArena, header: Header) -> Result<(Allocation, Self)> {
        let layout = Layout::new(header)?;
        let (allocation, view) = arena.allocate_mapped(layout.size() as u64)?;
        layout.write(&view)?;
        Ok((allocation, Self { view, layout }))
    }

    pub fn open(arena: &mut Arena, region: Region) -> Result<Self> {
        let view = arena.view(region)?;
        let layout = Layout::read(&view)?;
        if layout.header().columns.iter().any(|column| matches!(column, Column::Ragged(_))) {
            return Err(Error::invalid("a model's rows must all have one size"));
        }
        Ok(Self { view, layout })
    }

    pub fn header(&self) -> &Header {
        self.layout.header()
    }

    pub fn span(&self, column: usize, rows: Range<u32>) -> Result<Range<usize>> {
        let missing = || Error::internal(format!("a block lacks rows {rows:?} of column {column}"));
        self.layout.span(column, rows.clone()).ok_or_else(missing)
    }

    /// Copies `rows` of a column to the start of `into`, and returns how many bytes that was.
    pub fn read(&self, column: usize, rows: Range<u32>, into: &mut [u8]) -> Result<usize> {
        let span = self.span(column, rows)?;
        let into =
            into.get_mut(..span.len()).ok_or_else(|| Error::internal("a batch overflows"))?;
        self.view.read(span.start, into).map(|()| span.len())
    }

    /// Fills `rows` from `source`, beginning at its row `first`. Their columns must be alike.
    pub fn write(&self, rows: Range<u32>, source: Rows<'_>, first: u32) -> Result<()> {
        for (column, bytes) in source.columns.iter().enumerate() {
            let span = self.span(column, rows.clone())?;
            let start = bytes.len() / source.count as usize * first as usize;
            let bytes = bytes.get(start..start + span.len());
            self.view
                .write(span.start, bytes.ok_or_else(|| Error::internal("rows are missing"))?)?;
        }
        Ok(())
    }
}
