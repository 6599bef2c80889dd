//! Gathered rows as an Arrow record batch: one column for each leaf of a sample.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, LargeBinaryArray, LargeStringArray, RecordBatch,
    make_array,
};
use arrow_buffer::{BooleanBuffer, Buffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, Schema};
use bytes::Bytes;
use potluck_core::{Error, Result};
use potluck_shm::{Gathered, Piece};
use serde::Deserialize;
use serde_json::{Value, json};

/// The part of a block's schema that is not about Python. `_samples/schema.py` writes it.
#[derive(Deserialize)]
struct Node {
    kind: String,
    #[serde(default)]
    dtype: String,
    #[serde(default)]
    shape: Vec<usize>,
    #[serde(default)]
    are_texts: bool,
    keys: Option<Vec<Value>>,
    #[serde(default)]
    children: Vec<Node>,
}

impl Node {
    /// Its leaves, named by the keys and positions that lead to them.
    fn leaves<'a>(&'a self, path: &str, into: &mut Vec<(String, &'a Self)>) {
        if self.kind != "Fields" {
            return into.push((if path.is_empty() { "sample" } else { &path[1..] }.into(), self));
        }
        for (position, child) in self.children.iter().enumerate() {
            let step = match self.keys.as_ref().and_then(|keys| keys.get(position)) {
                Some(Value::String(key)) => key.clone(),
                Some(key) => key.to_string(),
                None => position.to_string(),
            };
            child.leaves(&format!("{path}.{step}"), into);
        }
    }
}

pub fn record_batch(piece: Piece) -> Result<RecordBatch> {
    convert(piece).map_err(|why| Error::invalid(format!("Arrow cannot hold these samples: {why}")))
}

fn convert(Piece { schema, rows, columns }: Piece) -> Result<RecordBatch, ArrowError> {
    let root: Node =
        serde_json::from_slice(&schema).map_err(|why| ArrowError::JsonError(why.to_string()))?;
    let mut leaves = Vec::new();
    root.leaves("", &mut leaves);
    let columns = leaves.iter().zip(columns).map(|((name, leaf), column)| {
        let array = array(leaf, rows, column)?;
        let mut field = Field::new(name, array.data_type().clone(), false);
        if !leaf.shape.is_empty() {
            field = field.with_metadata([
                ("ARROW:extension:name", "arrow.fixed_shape_tensor".to_owned()),
                ("ARROW:extension:metadata", json!({ "shape": leaf.shape }).to_string()),
            ]);
        }
        Ok((field, array))
    });
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.collect::<Result<_, ArrowError>>()?;
    RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)
}

fn array(
    leaf: &Node,
    rows: usize,
    Gathered { bytes, lengths }: Gathered,
) -> Result<ArrayRef, ArrowError> {
    let bytes = Buffer::from(Bytes::from_owner(bytes));
    if let Some(lengths) = lengths {
        let offsets = OffsetBuffer::from_lengths(lengths.into_iter().map(|len| len as usize));
        return Ok(match leaf.are_texts {
            true => Arc::new(LargeStringArray::try_new(offsets, bytes, None)?),
            false => Arc::new(LargeBinaryArray::try_new(offsets, bytes, None)?),
        });
    }
    let unfit = || ArrowError::CastError(format!("{} of shape {:?}", leaf.dtype, leaf.shape));
    let each =
        leaf.shape.iter().try_fold(1_i32, |size, side| size.checked_mul((*side).try_into().ok()?));
    let (each, kind) = each.zip(data_type(&leaf.dtype)).ok_or_else(unfit)?;
    let bytes = match kind {
        DataType::Boolean => {
            BooleanBuffer::from_iter(bytes.iter().map(|byte| *byte != 0)).into_inner()
        }
        _ => bytes,
    };
    let values = ArrayData::builder(kind.clone()).len(rows * each as usize).add_buffer(bytes);
    let values = make_array(values.build()?);
    if leaf.shape.is_empty() {
        return Ok(values);
    }
    let item = Arc::new(Field::new_list_field(kind, true));
    Ok(Arc::new(FixedSizeListArray::try_new_with_length(item, each, values, None, rows)?))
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
