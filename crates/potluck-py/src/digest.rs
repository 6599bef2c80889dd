//! The fast paths of the fingerprint: plain Python data, long tables and raw bytes, hashed with
//! XXH3-128.

mod arrays;
mod encoder;
mod record;
mod strings;
mod tensors;

use std::collections::HashSet;

use numpy::PyReadonlyArray1;
use potluck_core::outline;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use xxhash_rust::xxh3::xxh3_128;

use self::encoder::{Deferred, Encoder, Stop};
use self::strings::Strings;

/// The digest of a byte string.
#[pyfunction]
pub fn digest_bytes(data: &[u8]) -> [u8; 16] {
    xxh3_128(data).to_le_bytes()
}

/// The digest of a contiguous array of bytes.
#[pyfunction]
pub fn digest_array(py: Python<'_>, data: PyReadonlyArray1<'_, u8>) -> PyResult<[u8; 16]> {
    let bytes = data.as_slice()?;
    Ok(py.detach(|| digest_bytes(bytes)))
}

/// See [`outline::first_difference`].
#[pyfunction]
pub fn first_difference(ours: Vec<outline::Entry>, theirs: Vec<outline::Entry>) -> Option<String> {
    outline::first_difference(&ours, &theirs)
}

/// Whether a list or tuple holds the very objects that `earlier` does. It reads none of them.
#[pyfunction]
#[allow(unsafe_code)]
pub fn holds_same(table: &Bound<'_, PyAny>, earlier: &Bound<'_, PyTuple>) -> bool {
    let Ok(list) = table.cast_exact::<PyList>() else { return table.is(earlier) };
    let is_same = |(at, item): (isize, Borrowed<'_, '_, PyAny>)| {
        // SAFETY: `list` is a list and `at` is within it, as the GIL is held and no Python code
        // has run since its length was taken. The borrowed pointer is only compared.
        unsafe { pyo3::ffi::PyList_GetItem(list.as_ptr(), at) == item.as_ptr() }
    };
    list.len() == earlier.len() && (0..).zip(earlier.iter_borrowed()).all(is_same)
}

/// Hashes scalars, strings, and tuples, lists and dicts of them, by value alone.
#[pyclass(module = "potluck._native")]
pub struct PlainHasher {
    strings: Strings,
    simplify: Py<PyAny>,
    max_length: usize,
}

#[pymethods]
impl PlainHasher {
    /// `simplify` turns an immutable object into plain data that stands for it, and any other
    /// into `None`. A container with more than `max_length` items is a table, and is not plain.
    #[new]
    fn new(local_names: HashSet<String>, simplify: Py<PyAny>, max_length: usize) -> Self {
        Self { strings: Strings::new(local_names), simplify, max_length }
    }

    /// Whether a string's first path component was one of `local_names`.
    #[getter]
    fn saw_local_path(&self) -> bool {
        self.strings.saw_local_path
    }

    #[setter]
    fn set_saw_local_path(&mut self, seen: bool) {
        self.strings.saw_local_path = seen;
    }

    /// The short strings that were seen outside tables.
    #[getter]
    fn short_strings(&self) -> HashSet<String> {
        self.strings.short.clone()
    }

    /// The digest of `value`, or `None` if some part of it is not plain.
    fn digest(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Option<[u8; 16]>> {
        let simplify = self.simplify.bind(value.py()).clone();
        match Encoder::for_plain_data(&mut self.strings, simplify, self.max_length).digest(value) {
            Ok(digest) => Ok(Some(digest)),
            Err(Stop::NotPlain) => Ok(None),
            Err(Stop::Raised(error)) => Err(error),
        }
    }

    /// Hashes a list, tuple or dict of any length, with the instances in it.
    ///
    /// `layout_of` is given the first instance of each class. It returns a `RowLayout` or a
    /// `TensorLayout`, or a function like `simplify`, or `None` if such objects cannot be read here. The result is the
    /// digest, the objects that it does not cover, and whether any row could change in place.
    fn digest_table(
        &mut self,
        table: &Bound<'_, PyAny>,
        layout_of: Bound<'_, PyAny>,
    ) -> PyResult<([u8; 16], Vec<Deferred>, bool)> {
        let mut encoder = Encoder::for_table(&mut self.strings, layout_of);
        match encoder.digest(table) {
            Ok(digest) => Ok((digest, encoder.deferred, encoder.saw_mutable_part)),
            Err(Stop::NotPlain) => unreachable!("a table defers what is not plain"),
            Err(Stop::Raised(error)) => Err(error),
        }
    }
}
