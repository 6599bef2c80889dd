//! Gathered rows as a tree, and the one layout that fits all the rows of a stream.
//!
//! Workers describe each block on its own. So token lists that happen to be of one length in a
//! block look like a fixed shape there, and a stream's layout has to be found from several blocks.

use potluck_core::{Error, Result};
use potluck_shm::{Gathered, Piece};
use serde::Deserialize;
use serde_json::Value;

/// The part of a block's schema that is not about Python. `_samples/schema.py` writes it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    kind: String,
    dtype: String,
    shape: Vec<usize>,
    ndim: usize,
    encoding: String,
    keys: Option<Vec<Value>>,
    pub children: Vec<Node>,
    /// A leaf's memory. A ragged array has a column of shapes before that of its values.
    #[serde(skip)]
    pub columns: Vec<Gathered>,
}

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
        let mut root: Self = serde_json::from_slice(&schema).map_err(unfit)?;
        root.fill(&mut columns.into_iter())?;
        Ok(root)
    }

    fn fill(&mut self, columns: &mut impl Iterator<Item = Gathered>) -> Result<()> {
        let count = match self.kind.as_str() {
            "Fields" => return self.children.iter_mut().try_for_each(|child| child.fill(columns)),
            "Ragged" => 2,
            _ => 1,
        };
        self.columns = columns.take(count).collect();
        (self.columns.len() == count).then_some(()).ok_or_else(|| unfit("a column is missing"))
    }

    pub fn layout(&self) -> Layout {
        let dtype = self.dtype.clone();
        let field = |(position, child): (usize, &Self)| {
            let name = match self.keys.as_ref().and_then(|keys| keys.get(position)) {
                Some(Value::String(key)) => key.clone(),
                Some(key) => key.to_string(),
                None => position.to_string(),
            };
            (name, child.layout())
        };
        match self.kind.as_str() {
            "Fields" => Layout::Fields(self.children.iter().enumerate().map(field).collect()),
            "Ragged" => Layout::Lists { dtype, depth: self.ndim },
            "Objects" => Layout::Objects(self.encoding.clone()),
            _ => Layout::Dense { dtype, shape: self.shape.clone() },
        }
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
            ([column], _) => (self.shape.clone(), column, cell(column)),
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
