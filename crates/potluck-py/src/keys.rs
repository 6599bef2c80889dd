//! A dataset's keys, across the border.

use potluck_hub::protocol::{Item, Key};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt};

/// Plain integers travel as they are, and any other key as `pickle(key)`.
pub fn to_key(key: &Bound<'_, PyAny>, pickle: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(index) = key.cast_exact::<PyInt>()
        && let Ok(index) = index.extract()
    {
        return Ok(Key::Index(index));
    }
    Ok(Key::Pickled(pickle.call1((key,))?.cast::<PyBytes>()?.as_bytes().to_vec().into()))
}

pub fn from_key(py: Python<'_>, key: &Key) -> PyResult<Py<PyAny>> {
    match key {
        Key::Index(index) => index.into_py_any(py),
        Key::Pickled(bytes) => PyBytes::new(py, bytes).into_py_any(py),
    }
}

pub fn to_items(
    keys: &[Bound<'_, PyAny>],
    pickle: &Bound<'_, PyAny>,
    seed: u64,
    position: u64,
    together: bool,
) -> PyResult<Vec<Item>> {
    let keys: PyResult<_> = keys.iter().map(|key| to_key(key, pickle)).collect();
    Ok(potluck_hub::seeds::items(keys?, seed, position, together))
}

/// The seeds that `Session.request_fixed` gives these keys.
#[pyfunction]
pub fn sample_seeds(
    keys: Vec<Bound<'_, PyAny>>,
    pickle: Bound<'_, PyAny>,
    seed: u64,
    position: u64,
    together: bool,
) -> PyResult<Vec<u64>> {
    Ok(to_items(&keys, &pickle, seed, position, together)?.iter().map(|item| item.seed).collect())
}
