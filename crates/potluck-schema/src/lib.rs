//! What the columns of a block mean. This is the only definition of that, for both languages.
//!
//! A worker describes its samples with a [`Schema`], and stores that in the block's header. A
//! trainer reads it to rebuild the samples, and a gateway to make Arrow columns of them. The calls
//! of a shared model are described in the same way. With the feature `python`, the type is also
//! the Python class `potluck._native.Schema`.

use serde::{Deserialize, Serialize};

/// A tree with one leaf for each field of a sample. The leaves take the block's columns in order.
///
/// A `cls` names a Python class as `module:name`. A `dtype` is NumPy's or torch's name for a type
/// of number, such as `float32`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "python", pyo3::pyclass(frozen, from_py_object, module = "potluck._native"))]
pub enum Schema {
    /// Arrays, tensors or numbers that all have one shape, in one column.
    ///
    /// If the axes of a value lie in memory in another order, as in torch's `channels_last`, then
    /// `shape` is in the order of memory, and permuting a row by `axes` gives the value.
    Dense { cls: String, dtype: String, shape: Vec<usize>, axes: Option<Vec<usize>> },
    /// Arrays, tensors or nested lists whose shape varies, in two columns. The first has the shape
    /// of each row, as `ndim` little-endian 32-bit integers, and the second has its values.
    Ragged { cls: String, dtype: String, ndim: usize },
    /// Any other values, in one column whose rows vary in length. The encoding is `text` (UTF-8),
    /// `bytes` or `pickle`.
    Objects { encoding: String },
    /// A container. A dict has `keys`, which is a JSON list of strings and integers.
    Fields { cls: String, keys: Option<String>, children: Vec<Schema> },
}

impl Schema {
    /// Equal schemas give equal bytes, in any process.
    pub fn to_bytes(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(self)
    }

    /// The bytes may come from another host. The parser limits their depth, so that no input can
    /// overflow the stack.
    pub fn from_bytes(bytes: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(bytes)
    }
}
