//! The one copy that a reader makes: rows of several blocks into buffers of its own. The only
//! reader of a block need not make even that.

use std::mem::discriminant;

use potluck_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::block::{Column, Layout};
use crate::handover::{self, Handover};
use crate::{Allocation, Arena, Buffer, BufferPool, OwnedArena, Region, View};

/// Some rows of one block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub block: Region,
    /// Tells apart the blocks that a region holds one after the other.
    pub serial: u64,
    pub rows: Vec<u32>,
}

/// One column of a [`Piece`].
#[derive(Debug)]
pub struct Gathered {
    pub bytes: Buffer,
    /// The length of each row, for a ragged column.
    pub lengths: Option<Vec<u64>>,
}

/// Consecutive rows with one schema. Most batches are a single piece.
#[derive(Debug)]
pub struct Piece {
    pub schema: Vec<u8>,
    pub rows: usize,
    pub columns: Vec<Gathered>,
}

struct Source<'a> {
    view: View,
    layout: Layout,
    rows: &'a [u32],
}

impl<'a> Source<'a> {
    fn new(view: View, rows: &'a [u32]) -> Result<Self> {
        let layout = Layout::read(&view)?;
        match rows.iter().find(|row| **row >= layout.header().rows) {
            Some(row) => Err(Error::internal(format!("a block has no row {row}"))),
            None => Ok(Self { view, layout, rows }),
        }
    }
}

pub fn gather(arena: &mut Arena, parts: &[Part], pool: &BufferPool) -> Result<Vec<Piece>> {
    let sources = parts.iter().map(|part| Source::new(arena.view(part.block)?, &part.rows));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    sources.chunk_by(same_schema).map(|alike| gather_piece(alike, pool)).collect()
}

/// Like [`gather`], for a block that nobody else will read. Its large columns are not copied.
/// The caller has `unread` earlier batches that it has not passed on yet.
pub fn take(
    arena: &OwnedArena,
    block: Allocation,
    rows: &[u32],
    unread: usize,
    pool: &BufferPool,
) -> Result<Piece> {
    let sources = [Source::new(arena.view(block.region)?, rows)?];
    let (layout, header) = (&sources[0].layout, sources[0].layout.header());
    let is_whole = rows.iter().copied().eq(0..header.rows);
    let is_worthwhile = is_whole && layout.size() >= handover::LEAST_BYTES && !pool.has_lent();
    if !is_worthwhile || !Handover::has_room() {
        return gather_piece(&sources, pool);
    }
    let handover = Handover::begin(&arena.file, block, unread);
    let handed_over = |column: usize| {
        let span =
            layout.span(column, 0..header.rows).filter(|it| it.len() >= handover::LEAST_BYTES)?;
        let bytes = Buffer::handed_over(handover.column(span.clone()).ok()?, span.len())?;
        let lengths = match &header.columns[column] {
            Column::Dense(_) => None,
            Column::Ragged(lengths) => Some(lengths.clone()),
        };
        Some(Gathered { bytes, lengths })
    };
    let columns = (0..header.columns.len()).map(|column| {
        handed_over(column).map_or_else(|| gather_column(&sources, column, pool), Ok)
    });
    let columns = columns.collect::<Result<_>>()?;
    Ok(Piece { schema: header.schema.clone(), rows: rows.len(), columns })
}

fn same_schema(a: &Source, b: &Source) -> bool {
    let (a, b) = (a.layout.header(), b.layout.header());
    a.schema == b.schema
        && a.columns.iter().map(discriminant).eq(b.columns.iter().map(discriminant))
}

fn gather_piece(sources: &[Source], pool: &BufferPool) -> Result<Piece> {
    let header = sources[0].layout.header();
    let columns = (0..header.columns.len()).map(|column| gather_column(sources, column, pool));
    Ok(Piece {
        schema: header.schema.clone(),
        rows: sources.iter().map(|source| source.rows.len()).sum(),
        columns: columns.collect::<Result<_>>()?,
    })
}

fn gather_column(sources: &[Source], column: usize, pool: &BufferPool) -> Result<Gathered> {
    let mut runs = Vec::new();
    let mut lengths = None;
    for Source { view, layout, rows } in sources {
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            let span = layout.span(column, run[0]..run[0] + run.len() as u32);
            runs.extend(span.map(|span| (view, span)));
        }
        if let Column::Ragged(all) = &layout.header().columns[column] {
            lengths.get_or_insert_with(Vec::new).extend(rows.iter().map(|row| all[*row as usize]));
        }
    }
    let total = runs.iter().fold(0_usize, |total, (_, span)| total.saturating_add(span.len()));
    let mut bytes = pool.take(total)?;
    let mut rest = bytes.bytes_mut();
    for (view, span) in runs {
        let (into, after) = rest.split_at_mut(span.len());
        view.read_part(span.start, into, total)?;
        rest = after;
    }
    Ok(Gathered { bytes, lengths })
}
