//! Gathered rows as an Arrow record batch: one column for each leaf of a sample.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, LargeBinaryArray, LargeListArray, LargeStringArray,
    RecordBatch, make_array,
};
use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, Schema};
use bytes::Bytes;
use potluck_core::Result;
use potluck_shm::{Gathered, Piece};
use serde_json::json;

use super::columns::{Layout, Node, unfit};

/// A stream's layout is fixed once it has had this many rows, or bytes.
const SAMPLED_ROWS: usize = 256;
const SAMPLED_BYTES: usize = 64 << 20;

/// Turns the pieces of one stream into record batches that all have one schema.
#[derive(Default)]
pub struct Converter {
    layout: Option<Layout>,
    is_fixed: bool,
    waiting: Vec<(usize, Node)>,
    bytes: usize,
}

impl Converter {
    /// The batches that are ready. The first pieces wait until the layout is known.
    pub fn push(&mut self, piece: Piece) -> Result<Vec<RecordBatch>> {
        self.bytes += piece.columns.iter().map(|column| column.bytes.as_ref().len()).sum::<usize>();
        let (rows, node) = (piece.rows, Node::of(piece)?);
        let own = &node.layout;
        let merged = self.layout.as_ref().unwrap_or(own).merge(own)?;
        if self.is_fixed && self.layout.as_ref() != Some(&merged) {
            return Err(unfit("a field had one shape at the start of the stream, and now varies"));
        }
        self.layout = Some(merged);
        self.waiting.push((rows, node));
        let rows: usize = self.waiting.iter().map(|(rows, _)| rows).sum();
        self.is_fixed |= rows >= SAMPLED_ROWS || self.bytes >= SAMPLED_BYTES;
        if self.is_fixed { self.flush() } else { Ok(Vec::new()) }
    }

    pub fn flush(&mut self) -> Result<Vec<RecordBatch>> {
        let Some(layout) = &self.layout else { return Ok(Vec::new()) };
        let convert = |(rows, node)| {
            let mut columns = Vec::new();
            add_columns(layout, node, rows, "", &mut columns)?;
            let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
            RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)
        };
        self.waiting.drain(..).map(convert).collect::<Result<_, _>>().map_err(unfit)
    }
}

/// Adds a column for each leaf, named by the keys and positions that lead to it.
fn add_columns(
    layout: &Layout,
    mut node: Node,
    rows: usize,
    path: &str,
    into: &mut Vec<(Field, ArrayRef)>,
) -> Result<(), ArrowError> {
    let mut metadata = Vec::new();
    let array = match layout {
        Layout::Fields(fields) => {
            return fields.iter().zip(node.children).try_for_each(|((name, layout), child)| {
                add_columns(layout, child, rows, &format!("{path}.{name}"), into)
            });
        }
        Layout::Lists { dtype, depth } => lists(&node, rows, dtype, *depth)?,
        Layout::Dense { dtype, shape } => {
            if !shape.is_empty() {
                metadata.push(("ARROW:extension:name", "arrow.fixed_shape_tensor".to_owned()));
                metadata.push(("ARROW:extension:metadata", json!({ "shape": shape }).to_string()));
            }
            dense(node.columns.remove(0), rows, dtype, shape)?
        }
        Layout::Objects(encoding) => {
            if encoding == "pickle" {
                metadata.push(("potluck:encoding", encoding.clone()));
            }
            objects(node.columns.remove(0), encoding == "text")?
        }
    };
    let name = if path.is_empty() { "sample" } else { &path[1..] };
    let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value));
    let metadata: std::collections::HashMap<_, _> = metadata.collect();
    into.push((Field::new(name, array.data_type().clone(), false).with_metadata(metadata), array));
    Ok(())
}

fn objects(Gathered { bytes, lengths }: Gathered, is_text: bool) -> Result<ArrayRef, ArrowError> {
    let offsets = OffsetBuffer::from_lengths(lengths.into_iter().flatten().map(|len| len as usize));
    let bytes = Buffer::from(Bytes::from_owner(bytes));
    Ok(match is_text {
        true => Arc::new(LargeStringArray::try_new(offsets, bytes, None)?),
        false => Arc::new(LargeBinaryArray::try_new(offsets, bytes, None)?),
    })
}

fn dense(
    column: Gathered,
    rows: usize,
    dtype: &str,
    shape: &[usize],
) -> Result<ArrayRef, ArrowError> {
    let each =
        shape.iter().try_fold(1_i32, |size, side| size.checked_mul((*side).try_into().ok()?));
    let each = each.ok_or_else(|| ArrowError::CastError(format!("the shape {shape:?}")))?;
    let values =
        numbers(Buffer::from(Bytes::from_owner(column.bytes)), rows * each as usize, dtype)?;
    if shape.is_empty() {
        return Ok(values);
    }
    let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Ok(Arc::new(FixedSizeListArray::try_new_with_length(item, each, values, None, rows)?))
}

fn lists(node: &Node, rows: usize, dtype: &str, depth: usize) -> Result<ArrayRef, ArrowError> {
    let (mut lengths, mut bytes) = (vec![Vec::new(); depth], Vec::new());
    node.append_lists(rows, &mut lengths, &mut bytes);
    // A vector of bytes is not aligned for wider numbers.
    let mut aligned = MutableBuffer::new(bytes.len());
    aligned.extend_from_slice(&bytes);
    let count = lengths.last().map_or(rows, |innermost| innermost.iter().sum());
    lengths.into_iter().try_rfold(numbers(aligned.into(), count, dtype)?, |items, lengths| {
        let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        let lists =
            LargeListArray::try_new(item, OffsetBuffer::from_lengths(lengths), items, None)?;
        Ok(Arc::new(lists) as ArrayRef)
    })
}

fn numbers(bytes: Buffer, count: usize, dtype: &str) -> Result<ArrayRef, ArrowError> {
    let kind =
        data_type(dtype).ok_or_else(|| ArrowError::CastError(format!("the dtype {dtype}")))?;
    let bytes = match kind {
        DataType::Boolean => {
            BooleanBuffer::from_iter(bytes.iter().map(|byte| *byte != 0)).into_inner()
        }
        _ => bytes,
    };
    Ok(make_array(ArrayData::builder(kind).len(count).add_buffer(bytes).build()?))
}

fn data_type(dtype: &str) -> Option<DataType> {
    Some(match dtype {
        "bool" => DataType::Boolean,
        "int8" => DataType::Int8,
        "int16" => DataType::Int16,
        "int32" => DataType::Int32,
        "int64" => DataType::Int64,
        "uint8" => DataType::UInt8,
        "uint16" => DataType::UInt16,
        "uint32" => DataType::UInt32,
        "uint64" => DataType::UInt64,
        "float16" => DataType::Float16,
        "float32" => DataType::Float32,
        "float64" => DataType::Float64,
        _ => return None,
    })
}
