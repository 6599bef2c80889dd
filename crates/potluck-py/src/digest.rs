//! The fast paths of the fingerprint: plain Python data and raw bytes, hashed with XXH3-128.

use std::collections::HashSet;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// Deeper data, and so any cycle, is left to the Python walk, which does not recurse.
const MAX_DEPTH: usize = 6;
/// Small writes are gathered up to this size, because XXH3 is fastest on long input.
const CHUNK: usize = 1 << 16;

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
    local_names: HashSet<String>,
    simplify: Py<PyAny>,
    /// Whether a string's first path component was one of `local_names`.
    #[pyo3(get, set)]
    saw_local_path: bool,
    /// Whether the last value held a list or a dict.
    #[pyo3(get)]
    saw_mutable_part: bool,
}

#[pymethods]
impl PlainHasher {
    /// `simplify` turns an immutable object into plain data that stands for it, and any other
    /// into `None`.
    #[new]
    fn new(local_names: HashSet<String>, simplify: Py<PyAny>) -> Self {
        Self { local_names, simplify, saw_local_path: false, saw_mutable_part: false }
    }

    /// The digest of `value`, or `None` if some part of it is not plain.
    fn digest(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Option<[u8; 16]>> {
        let mut stream = Stream::default();
        self.saw_mutable_part = false;
        match self.write(&mut stream, value, 0) {
            Ok(()) => Ok(Some(stream.finish())),
            Err(Stop::NotPlain) => Ok(None),
            Err(Stop::Raised(error)) => Err(error),
        }
    }
}

enum Stop {
    NotPlain,
    Raised(PyErr),
}

impl PlainHasher {
    fn write(
        &mut self,
        out: &mut Stream,
        value: &Bound<'_, PyAny>,
        depth: usize,
    ) -> Result<(), Stop> {
        if let Some(text) = value.cast_exact::<PyString>().ok().and_then(|text| text.to_str().ok())
        {
            self.note_path(text);
            out.bytes(b's', text.as_bytes());
        } else if let Some(number) =
            value.cast_exact::<PyInt>().ok().and_then(|int| int.extract::<i64>().ok())
        {
            out.word(b'i', number as u64);
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            out.word(b'f', number.value().to_bits());
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            out.word(b'?', flag.is_true().into());
        } else if value.is_none() {
            out.word(b'n', 0);
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            if let Ok(text) = str::from_utf8(bytes.as_bytes()) {
                self.note_path(text);
            }
            out.bytes(b'b', bytes.as_bytes());
        } else if depth >= MAX_DEPTH {
            return Err(Stop::NotPlain);
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            out.word(b'(', tuple.len() as u64);
            tuple.iter_borrowed().try_for_each(|item| self.write(out, &item, depth + 1))?;
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            self.saw_mutable_part |= depth > 0;
            out.word(b'[', list.len() as u64);
            list.iter().try_for_each(|item| self.write(out, &item, depth + 1))?;
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            self.saw_mutable_part |= depth > 0;
            out.word(b'{', dict.len() as u64);
            // A copy, because another thread may resize the dict while `simplify` runs.
            for (key, item) in dict.copy().map_err(Stop::Raised)? {
                self.write(out, &key, depth + 1)?;
                self.write(out, &item, depth + 1)?;
            }
        } else {
            let simple = self.simplify.bind(value.py()).call1((value,)).map_err(Stop::Raised)?;
            if simple.is_none() {
                return Err(Stop::NotPlain);
            }
            out.word(b'o', 0);
            self.write(out, &simple, 0)?;
        }
        Ok(())
    }

    fn note_path(&mut self, text: &str) {
        if !self.saw_local_path && !text.starts_with('/') {
            let first = text.split_once('/').map_or(text, |(first, _)| first);
            self.saw_local_path = self.local_names.contains(first);
        }
    }
}

/// Tagged, length-prefixed values on their way into one digest.
#[derive(Default)]
struct Stream {
    pending: Vec<u8>,
    long: Option<Box<Xxh3Default>>,
}

impl Stream {
    fn word(&mut self, tag: u8, word: u64) {
        if self.pending.len() >= CHUNK {
            self.flush();
        }
        self.pending.push(tag);
        self.pending.extend_from_slice(&word.to_le_bytes());
    }

    fn bytes(&mut self, tag: u8, bytes: &[u8]) {
        self.word(tag, bytes.len() as u64);
        if bytes.len() < CHUNK {
            self.pending.extend_from_slice(bytes);
        } else {
            self.flush().update(bytes);
        }
    }

    fn flush(&mut self) -> &mut Xxh3Default {
        let hasher = self.long.get_or_insert_default();
        hasher.update(&self.pending);
        self.pending.clear();
        hasher
    }

    fn finish(mut self) -> [u8; 16] {
        match self.long {
            Some(_) => self.flush().digest128().to_le_bytes(),
            None => digest_bytes(&self.pending),
        }
    }
}
