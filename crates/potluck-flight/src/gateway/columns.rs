//! Gathered rows as a tree, and the one layout that fits all the rows of a stream.
//!
//! Workers describe each block on its own. So token lists that happen to be of one length in a
//! block look like a fixed shape there, and a stream's layout has to be found from several blocks.

use potluck_core::{Error, Result};
use potluck_schema::Schema;
use potluck_shm::{Gathered, Piece};
use serde_json::Value;

/// One field of some gathered rows.
pub struct Node {
    /// The layout that would fit these rows alone.
    pub layout: Layout,
    pub children: Vec<Node>,
    /// A leaf's memory. A ragged array has a column of shapes before that of its values.
    pub columns: Vec<Gathered>,
}

/// The Arrow columns that a field becomes.
#[derive(Clone, Debug, PartialEq)]
pub enum Layout {
    Fields(Vec<(String, Layout)>),
    Dense {
        dtype: String,
        shape: Vec<usize>,
    },
    Lists {
        dtype: String,
        depth: usize,
    },
    /// The encoding is `text`, `bytes` or `pickle`.
    Objects(String),
}

pub fn unfit(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("Arrow cannot hold these samples: {why}"))
}

impl Node {
    pub fn of(Piece { schema, columns, .. }: Piece) -> Result<Self> {
        Self::over(Schema::from_bytes(&schema).map_err(unfit)?, &mut columns.into_iter())
    }

    fn over(schema: Schema, columns: &mut impl Iterator<Item = Gathered>) -> Result<Self> {
        let (layout, count) = match schema {
            Schema::Dense { axes: Some(_), .. } => return Err(unfit("their axes are permuted")),
            Schema::Dense { dtype, shape, .. } => (Layout::Dense { dtype, shape }, 1),
            Schema::Ragged { dtype, ndim, .. } => (Layout::Lists { dtype, depth: ndim }, 2),
            Schema::Objects { encoding } => (Layout::Objects(encoding), 1),
            Schema::Fields { keys, children, .. } => {
                let children = children.into_iter().map(|child| Self::over(child, columns));
                return Self::container(keys.as_deref(), children.collect::<Result<_>>()?);
            }
        };
        let columns: Vec<_> = columns.take(count).collect();
        if columns.len() < count {
            return Err(unfit("a column is missing"));
        }
        Ok(Self { layout, children: Vec::new(), columns })
    }

    /// The fields of a dict are named by their keys, and those of a sequence by their positions.
    fn container(keys: Option<&str>, children: Vec<Self>) -> Result<Self> {
        let keys: Vec<Value> = serde_json::from_str(keys.unwrap_or("[]")).map_err(unfit)?;
        let field = |(position, child): (usize, &Self)| {
            let name = match keys.get(position) {
                Some(Value::String(key)) => key.clone(),
                Some(key) => key.to_string(),
                None => position.to_string(),
            };
            (name, child.layout.clone())
        };
        let layout = Layout::Fields(children.iter().enumerate().map(field).collect());
        Ok(Self { layout, children, columns: Vec::new() })
    }

    /// Appends its rows as nested lists: the lengths of the lists at each depth, and the values.
    pub fn append_lists(&self, rows: usize, lengths: &mut [Vec<usize>], values: &mut Vec<u8>) {
        let mut start = 0;
        for row in 0..rows {
            self.append_row(row, rows, &mut start, lengths, values);
        }
    }

    fn append_row(
        &self,
        row: usize,
        rows: usize,
        start: &mut usize,
        lengths: &mut [Vec<usize>],
        values: &mut Vec<u8>,
    ) {
        let cell = |column: &Gathered| {
            let width = column.bytes.as_ref().len() / rows;
            row * width..(row + 1) * width
        };
        let (shape, column, span) = match (&self.columns[..], lengths.split_first_mut()) {
            ([], None) => return,
            ([], Some((outer, inner))) => {
                outer.push(self.children.len());
                let append = |child: &Self| child.append_row(row, rows, &mut 0, inner, values);
                return self.children.iter().for_each(append);
            }
            ([column], _) => {
                let Layout::Dense { shape, .. } = &self.layout else { return };
                (shape.clone(), column, cell(column))
            }
            ([shapes, column, ..], _) => {
                let sides = shapes.bytes.as_ref()[cell(shapes)].as_chunks().0.iter();
                let size = column.lengths.iter().flat_map(|all| all.get(row)).sum::<u64>() as usize;
                *start += size;
                let shape = sides.map(|side| u32::from_le_bytes(*side) as usize).collect();
                (shape, column, *start - size..*start)
            }
        };
        let mut lists = 1_usize;
        for (side, level) in shape.into_iter().zip(lengths) {
            level.extend(std::iter::repeat_n(side, lists));
            lists = lists.saturating_mul(side);
        }
        values.extend(column.bytes.as_ref().get(span).unwrap_or_default());
    }
}

impl Layout {
    /// A layout that holds the rows of both.
    pub fn merge(&self, other: &Self) -> Result<Self> {
        match (self, other) {
            _ if self == other => return Ok(self.clone()),
            (Self::Fields(ours), Self::Fields(theirs))
                if ours.iter().map(|(name, _)| name).eq(theirs.iter().map(|(name, _)| name)) =>
            {
                let merged = ours
                    .iter()
                    .zip(theirs)
                    .map(|((name, ours), (_, theirs))| Ok((name.clone(), ours.merge(theirs)?)));
                return merged.collect::<Result<_>>().map(Self::Fields);
            }
            _ => {}
        }
        let (dtype, depth) = match (self.as_lists(), other.as_lists()) {
            (Some(ours), Some(theirs)) if ours == theirs => ours,
            (Some(lists @ (_, 1..)), None) if *other == Self::Fields(Vec::new()) => lists,
            (None, Some(lists @ (_, 1..))) if *self == Self::Fields(Vec::new()) => lists,
            _ => return Err(unfit(format!("some are {self:?}, and some are {other:?}"))),
        };
        Ok(Self::Lists { dtype: dtype.into(), depth })
    }

    /// Its dtype and depth, if it can be read as nested lists of numbers.
    fn as_lists(&self) -> Option<(&str, usize)> {
        match self {
            Self::Dense { dtype, shape } => Some((dtype, shape.len())),
            Self::Lists { dtype, depth } => Some((dtype, *depth)),
            Self::Fields(fields) => {
                let (dtype, depth) = fields.first()?.1.as_lists()?;
                let is_item = |(at, (name, item)): (usize, &(String, Self))| {
                    *name == at.to_string()
                        && !matches!(item, Self::Lists { .. })
                        && item.as_lists() == Some((dtype, depth))
                };
                fields.iter().enumerate().all(is_item).then_some((dtype, depth + 1))
            }
            Self::Objects(_) => None,
        }
    }
}
