//! Reads the small arrays and tensors in a table. Asking Python for each one's bytes took longer
//! than starting the workers of a pass.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::record;

/// A larger array is left to the Python walk, which hashes it where it lies.
const MAX_BYTES: usize = 1 << 16;

fn write_shape(shape: &[usize], out: &mut Vec<u8>) {
    for number in std::iter::once(&shape.len()).chain(shape) {
        out.extend_from_slice(&(*number as u64).to_le_bytes());
    }
}

/// Appends an `ndarray` of numbers. Returns false, and appends nothing, for any other, and for one
/// whose memory may be a file's or another process's.
pub fn write_array(value: &Bound<'_, PyAny>, out: &mut Vec<u8>) -> PyResult<bool> {
    let array = value.cast::<PyUntypedArray>()?;
    let dtype = array.dtype();
    let bytes = array.len().saturating_mul(dtype.itemsize());
    if !b"biufc".contains(&dtype.kind()) || bytes > MAX_BYTES || borrows_memory(array) {
        return Ok(false);
    }
    if !array.is_c_contiguous() {
        return write_array(&array.call_method0(intern!(value.py(), "copy"))?, out);
    }
    out.extend_from_slice(&[b'a', dtype.char(), dtype.byteorder()]);
    write_shape(array.shape(), out);
    if bytes > 0 {
        // SAFETY: A contiguous array has this many bytes at its data pointer. It is alive, and
        // nothing can resize it while the GIL is held.
        out.extend_from_slice(unsafe {
            std::slice::from_raw_parts((*array.as_array_ptr()).fields.data.cast(), bytes)
        });
    }
    Ok(true)
}

fn borrows_memory(array: &Bound<'_, PyUntypedArray>) -> bool {
    // SAFETY: The array is alive, and its `base` is null or an object that it keeps alive.
    let base =
        unsafe { Borrowed::from_ptr_or_opt(array.py(), (*array.as_array_ptr()).fields.base) };
    base.is_some_and(|base| base.cast::<PyUntypedArray>().map_or(true, |it| borrows_memory(&it)))
}

/// See `TensorLayout` in Python.
#[derive(FromPyObject)]
pub struct TensorLayout<'py> {
    dtypes: Vec<(Bound<'py, PyAny>, u8)>,
    doubtful: Vec<(usize, usize)>,
    is_private: Bound<'py, PyAny>,
}

pub struct TensorReader<'py> {
    layout: TensorLayout<'py>,
    /// Whether each tensor that rows are views of is private, by its address. The tensors are kept
    /// alive, so that no address is reused.
    bases: RefCell<BTreeMap<usize, (Bound<'py, PyAny>, bool)>>,
}

impl<'py> TensorReader<'py> {
    pub fn new(layout: TensorLayout<'py>) -> Self {
        Self { layout, bases: RefCell::default() }
    }

    /// Like [`write_array`], for a `torch.Tensor`.
    pub fn write(&self, tensor: &Bound<'py, PyAny>, out: &mut Vec<u8>) -> PyResult<bool> {
        let py = tensor.py();
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(kind) = self.layout.dtypes.iter().position(|(known, _)| known.is(&dtype)) else {
            return Ok(false);
        };
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            || tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || !record::instance_dict(tensor)?.is_empty()
        {
            return Ok(false);
        }
        // A sparse tensor has no address, and a nested one no shape.
        let (Ok(start), Ok(shape)) = (address_of(tensor), tensor.getattr(intern!(py, "shape")))
        else {
            return Ok(false);
        };
        let shape = shape.cast::<PyTuple>()?.iter_borrowed().map(|length| length.extract());
        let shape = shape.collect::<PyResult<Vec<usize>>>()?;
        let item_bytes = usize::from(self.layout.dtypes[kind].1);
        let bytes = shape.iter().fold(item_bytes, |bytes, length| bytes.saturating_mul(*length));
        if bytes > MAX_BYTES || (start == 0 && bytes > 0) || !self.is_private(tensor, start)? {
            return Ok(false);
        }
        let dense = tensor.call_method0(intern!(py, "contiguous"))?;
        let start = if dense.is(tensor) { start } else { address_of(&dense)? };
        out.extend_from_slice(&[b't', kind as u8]);
        write_shape(&shape, out);
        if bytes > 0 {
            // SAFETY: `dense` is a live, contiguous tensor in the CPU's memory, with this shape and
            // item size, so it has this many bytes at its address.
            out.extend_from_slice(unsafe { std::slice::from_raw_parts(start as *const u8, bytes) });
        }
        Ok(true)
    }

    fn is_private(&self, tensor: &Bound<'py, PyAny>, start: usize) -> PyResult<bool> {
        let ask = || self.layout.is_private.call1((tensor,))?.is_truthy();
        let base = tensor.getattr(intern!(tensor.py(), "_base"))?;
        if base.is_none() {
            let next = self.layout.doubtful.partition_point(|(_, end)| *end <= start);
            let is_doubtful =
                self.layout.doubtful.get(next).is_some_and(|(first, _)| *first <= start);
            return if is_doubtful { ask() } else { Ok(true) };
        }
        let (mut verdicts, key) = (self.bases.borrow_mut(), base.as_ptr() as usize);
        if let Some((_, verdict)) = verdicts.get(&key) {
            return Ok(*verdict);
        }
        let verdict = ask()?;
        verdicts.insert(key, (base, verdict));
        Ok(verdict)
    }
}

fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}
