//! Reads the small arrays in a table. Asking Python for each one's bytes takes longer than starting
//! the workers of a pass.
#![allow(unsafe_code)]

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;

/// A larger array is left to the Python walk, which hashes it where it lies.
pub const MAX_BYTES: usize = 1 << 16;

pub fn write_shape(shape: &[usize], out: &mut Vec<u8>) {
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
