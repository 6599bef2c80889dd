//! The cache's store and counters.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use potluck_cache::entry::Encoded;
use potluck_cache::{About, Access, EntryMemory, Found, Key, Stamp, Store, Totals, Unpublished};
use potluck_core::Error;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::file_stamp::FileStamp;
use crate::process_local::ProcessLocal;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CacheEntry>()?;
    module.add_class::<CacheLabel>()?;
    module.add_class::<CacheStore>()?;
    module.add_class::<FileStamp>()?;
    module.add_class::<JobCounters>()?;
    module.add_class::<UnpublishedEntry>()?;
    module.add_class::<crate::watch::Watch>()?;
    module.add_function(wrap_pyfunction!(default_cache_directory, module)?)?;
    module.add_function(wrap_pyfunction!(crate::exchange::exchange, module)?)?;
    module.add_function(wrap_pyfunction!(crate::exchange::set_class, module)?)?;
    module.add_function(wrap_pyfunction!(crate::file_stamp::read_counts, module)?)?;
    module.add_function(wrap_pyfunction!(crate::file_stamp::stamp_file, module)?)
}

#[pyfunction]
fn default_cache_directory() -> std::ffi::OsString {
    potluck_cache::default_directory().into()
}

/// Keeps an entry's memory alive for as long as an array views it.
#[pyclass(frozen, module = "potluck._native")]
struct EntryOwner {
    _memory: EntryMemory,
}

#[pyclass(frozen, module = "potluck._native")]
pub struct CacheEntry {
    /// Arrays of bytes. If they are writable, nobody else sees their changes.
    #[pyo3(get)]
    parts: Vec<Py<PyArray1<u8>>>,
    #[pyo3(get)]
    compute_time: u64,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    is_mapped: bool,
    files: Vec<Stamp>,
}

#[pymethods]
impl CacheEntry {
    #[getter]
    fn files(&self) -> Vec<FileStamp> {
        self.files.iter().cloned().map(FileStamp).collect()
    }
}

impl CacheEntry {
    #[allow(unsafe_code)]
    fn new(py: Python<'_>, Found { layout, mut memory }: Found) -> PyResult<Self> {
        let (is_mapped, writable) =
            (memory.is_mapped(), memory.bytes_mut().map(<[u8]>::as_mut_ptr));
        let first = writable.unwrap_or_else(|| memory.bytes().as_ptr().cast_mut());
        let owner = Bound::new(py, EntryOwner { _memory: memory })?.into_any();
        let parts = layout.parts.iter().map(|part| {
            // SAFETY: the parts lie within the memory, which does not move with its owner. Each
            // array keeps that owner alive, and no Rust code touches the memory again.
            let array = unsafe {
                let view = ArrayView1::from_shape_ptr(part.len(), first.add(part.start));
                PyArray1::borrow_from_array(&view, owner.clone())
            };
            if writable.is_none() {
                array.readwrite().make_nonwriteable();
            }
            array.unbind()
        });
        let (parts, head) = (parts.collect(), layout.head);
        let (compute_time, files) = (head.compute_time, head.files);
        Ok(Self { parts, compute_time, size: layout.size, is_mapped, files })
    }
}

/// A function's name and the outline of its settings, which are stored beside its entries.
#[pyclass(frozen, module = "potluck._native")]
pub struct CacheLabel(About);

#[pymethods]
impl CacheLabel {
    #[new]
    fn new(name: String, outline: Vec<(String, String)>) -> Self {
        Self(About { name, outline })
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct UnpublishedEntry(ProcessLocal<Unpublished>);

#[pymethods]
impl UnpublishedEntry {
    fn publish(&self, py: Python<'_>) -> PyResult<()> {
        let entry = self.0.get()?;
        Ok(py.detach(|| entry.publish())?)
    }
}

/// A key is two digests of sixteen bytes: the function's, and the call's.
#[pyclass(frozen, weakref, module = "potluck._native")]
pub struct CacheStore(ProcessLocal<Store>);

#[pymethods]
impl CacheStore {
    #[new]
    fn new(py: Python<'_>, directory: PathBuf, limit: Option<u64>) -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(py.detach(|| Store::create(&directory, limit))?)))
    }

    fn get(&self, py: Python<'_>, key: &[u8], is_read_only: bool) -> PyResult<Option<CacheEntry>> {
        let access = if is_read_only { Access::Read } else { Access::ReadAndWrite };
        let (store, key) = (self.0.get()?, to_key(key)?);
        py.detach(|| store.find(key, access)).map(|found| CacheEntry::new(py, found)).transpose()
    }

    /// Returns `None` if the limit leaves no room. Raises `OSError` if the disk refuses.
    fn put(
        &self,
        py: Python<'_>,
        key: &[u8],
        label: &CacheLabel,
        compute_time: u64,
        files: Vec<PyRef<'_, FileStamp>>,
        parts: Vec<PyReadonlyArray1<'_, u8>>,
    ) -> PyResult<Option<UnpublishedEntry>> {
        let (store, key) = (self.0.get()?, to_key(key)?);
        let parts = parts.iter().map(|part| part.as_slice()).collect::<Result<Vec<_>, _>>()?;
        let files = files.iter().map(|file| file.0.clone()).collect();
        let entry = Encoded::new(compute_time, files, &parts)?;
        let written = py.detach(|| store.put(key, &label.0, &entry))?;
        Ok(written.map(ProcessLocal::new).map(UnpublishedEntry))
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

    /// If the key's function has entries only under other settings, the latest of their outlines.
    fn other_settings(&self, key: &[u8]) -> PyResult<Vec<Vec<(String, String)>>> {
        let others = self.0.get()?.other_settings(to_key(key)?.function);
        Ok(others.into_iter().map(|about| about.outline).collect())
    }

    /// Returns the id of the process that is computing the entry, unless this one now is.
    fn claim(&self, key: &[u8]) -> PyResult<Option<u32>> {
        Ok(self.0.get()?.claim(to_key(key)?))
    }

    fn release(&self, key: &[u8], is_pending: bool) -> PyResult<()> {
        self.0.get()?.release(to_key(key)?, is_pending);
        Ok(())
    }

    fn count(&self, hits: u64, misses: u64, saved_time: u64) -> PyResult<()> {
        self.0.get()?.count(Totals { hits, misses, saved_time });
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
    let (&[function, call], []) = bytes.as_chunks() else {
        return Err(Error::internal("a cache key has 32 bytes")).or_raise();
    };
    Ok(Key { function: u128::from_le_bytes(function), call: u128::from_le_bytes(call) })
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
