//! The cache's store and counters.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use potluck_cache::entry::Index;
use potluck_cache::{Key, Stamp, Store};
use potluck_core::Error;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::OrRaise;
use crate::process_local::ProcessLocal;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CacheEntry>()?;
    module.add_class::<CacheStore>()?;
    module.add_class::<FileStamp>()?;
    module.add_class::<JobCounters>()?;
    module.add_class::<crate::watch::Watch>()?;
    module.add_function(wrap_pyfunction!(default_cache_directory, module)?)?;
    module.add_function(wrap_pyfunction!(stamp_file, module)?)
}

#[pyfunction]
fn default_cache_directory() -> std::ffi::OsString {
    potluck_cache::default_directory().into()
}

/// The state of a file before it was read.
#[pyclass(frozen, module = "potluck._native")]
pub struct FileStamp(Stamp);

#[pymethods]
impl FileStamp {
    #[getter]
    fn path<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.path)
    }

    #[getter]
    fn exists(&self) -> bool {
        self.0.state.is_some()
    }

    /// The file's size, inode, and times of modification and change, unless it does not exist.
    #[getter]
    fn state(&self) -> Option<(u64, u64, i64, i64)> {
        self.0.state.map(|state| (state.size, state.inode, state.modified, state.changed))
    }
}

/// Returns `None` if the file changed so recently that another change might not show.
#[pyfunction]
fn stamp_file(py: Python<'_>, path: &[u8]) -> Option<FileStamp> {
    py.detach(|| Stamp::take(path)).map(FileStamp)
}

#[pyclass(frozen, module = "potluck._native")]
pub struct CacheEntry {
    /// New arrays of bytes, which nobody else holds.
    #[pyo3(get)]
    parts: Vec<Py<PyArray1<u8>>>,
    #[pyo3(get)]
    compute_time: u64,
    files: Vec<Stamp>,
}

#[pymethods]
impl CacheEntry {
    #[getter]
    fn files(&self) -> Vec<FileStamp> {
        self.files.iter().cloned().map(FileStamp).collect()
    }
}

/// A key is two digests of sixteen bytes: the function's, and that of its arguments.
#[pyclass(frozen, module = "potluck._native")]
pub struct CacheStore(ProcessLocal<Store>);

#[pymethods]
impl CacheStore {
    #[new]
    fn new(py: Python<'_>, directory: PathBuf, limit: Option<u64>) -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(py.detach(|| Store::create(&directory, limit))?)))
    }

    fn get(&self, py: Python<'_>, key: &[u8]) -> PyResult<Option<CacheEntry>> {
        let (store, key) = (self.0.get()?, to_key(key)?);
        let Some(found) = py.detach(|| store.find(key)) else { return Ok(None) };
        let arrays = found.index().lengths.iter().map(|&length| empty_array(py, length));
        let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
        let mut borrows: Vec<_> = arrays.iter().map(|array| array.readwrite()).collect();
        let parts = borrows.iter_mut().map(|array| array.as_slice_mut());
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        let Ok(Index { compute_time, files, .. }) = py.detach(|| found.read_into(&mut parts))
        else {
            store.remove(key);
            return Ok(None);
        };
        drop(borrows);
        let parts = arrays.into_iter().map(Bound::unbind).collect();
        Ok(Some(CacheEntry { parts, compute_time, files }))
    }

    /// Returns false if the limit leaves no room. Raises `OSError` if the disk refuses.
    fn put(
        &self,
        py: Python<'_>,
        key: &[u8],
        name: String,
        compute_time: u64,
        files: Vec<PyRef<'_, FileStamp>>,
        parts: Vec<PyReadonlyArray1<'_, u8>>,
    ) -> PyResult<bool> {
        let store = self.0.get()?;
        let parts = parts.iter().map(|part| part.as_slice()).collect::<Result<Vec<_>, _>>()?;
        let index = Index {
            key: to_key(key)?,
            name,
            compute_time,
            files: files.iter().map(|file| file.0.clone()).collect(),
            lengths: parts.iter().map(|part| part.len() as u64).collect(),
        };
        Ok(py.detach(|| store.put(&index, &parts))?)
    }

    fn remove(&self, key: &[u8]) -> PyResult<()> {
        self.0.get()?.remove(to_key(key)?);
        Ok(())
    }

    /// Returns how many bytes were evicted.
    fn shrink_to_limit(&self, py: Python<'_>) -> PyResult<u64> {
        let store = self.0.get()?;
        Ok(py.detach(|| store.shrink_to_limit())?)
    }

    /// Deletes every entry of the key's function.
    fn clear(&self, py: Python<'_>, key: &[u8]) -> PyResult<()> {
        let (store, key) = (self.0.get()?, to_key(key)?);
        Ok(py.detach(|| store.clear(key.function))?)
    }

    fn claim(&self, key: &[u8]) -> PyResult<bool> {
        Ok(self.0.get()?.claim(to_key(key)?))
    }

    fn release(&self, key: &[u8]) -> PyResult<()> {
        self.0.get()?.release(to_key(key)?);
        Ok(())
    }

    fn count(&self, hits: u64, misses: u64, saved_time: u64) -> PyResult<()> {
        self.0.get()?.count(hits, misses, saved_time);
        Ok(())
    }

    fn is_deleted(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_deleted())
    }

    /// The directory's size and limit in bytes.
    fn size(&self) -> PyResult<(u64, u64)> {
        let summary = self.0.get()?.summary()?;
        Ok((summary.bytes, summary.limit))
    }
}

fn to_key(bytes: &[u8]) -> PyResult<Key> {
    let (&[function, arguments], []) = bytes.as_chunks() else {
        return Err(Error::internal("a cache key has 32 bytes")).or_raise();
    };
    Ok(Key { function: u128::from_le_bytes(function), arguments: u128::from_le_bytes(arguments) })
}

/// Through Python, so that a lack of memory is an exception.
fn empty_array(py: Python<'_>, length: u64) -> PyResult<Bound<'_, PyArray1<u8>>> {
    static EMPTY: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    let array = EMPTY.import(py, "numpy", "empty")?.call1((length, numpy::dtype::<u8>(py)))?;
    Ok(array.cast_into()?)
}

#[pyclass(frozen, module = "potluck._native")]
pub struct JobCounters(ProcessLocal<potluck_cache::JobCounters>);

#[pymethods]
impl JobCounters {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(potluck_cache::JobCounters::create()?)))
    }

    #[staticmethod]
    fn of_process(pid: u32) -> Option<Self> {
        potluck_cache::JobCounters::of_process(pid).map(ProcessLocal::new).map(Self)
    }

    /// Adds to a counter, and returns what it was before.
    fn add(&self, record: u64, counter: usize, amount: u64) -> PyResult<u64> {
        Ok(self.counter(record, counter)?.fetch_add(amount, Relaxed))
    }

    /// Sets bits of a counter, and returns what it was before.
    fn set_bits(&self, record: u64, counter: usize, bits: u64) -> PyResult<u64> {
        Ok(self.counter(record, counter)?.fetch_or(bits, Relaxed))
    }
}

impl JobCounters {
    fn counter(&self, record: u64, counter: usize) -> PyResult<&AtomicU64> {
        let found = self.0.get()?.record(record).get(counter);
        found.ok_or_else(|| Error::internal(format!("there is no counter {counter}"))).or_raise()
    }
}
