//! Converts between the protocol's types and the named tuples of `potluck/_support/messages.py`.

use potluck_hub::protocol::{Item, Key, Origin};
use potluck_shm::Piece;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyInt};
use pyo3::{FromPyObject, IntoPyObjectExt};

use crate::memory::Memory;

pub type Object<'py> = Bound<'py, PyAny>;

fn lookup<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module =
        MODULE.get_or_try_init(py, || py.import("potluck._support.messages").map(Bound::unbind))?;
    module.bind(py).getattr(name)
}

/// Makes the named tuple `class`.
pub fn named<'py>(
    py: Python<'py>,
    class: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Object<'py>> {
    lookup(py, class)?.call1(fields)
}

/// Plain integers travel as they are, and any other key as `pickle(key)`.
fn to_key(key: &Object<'_>, pickle: &Object<'_>) -> PyResult<Key> {
    if let Ok(index) = key.cast_exact::<PyInt>()
        && let Ok(index) = index.extract()
    {
        return Ok(Key::Index(index));
    }
    Ok(Key::Pickled(pickle.call1((key,))?.cast::<PyBytes>()?.as_bytes().to_vec().into()))
}

pub fn to_keys(keys: &[Object<'_>], pickle: &Object<'_>) -> PyResult<Vec<Key>> {
    keys.iter().map(|key| to_key(key, pickle)).collect()
}

pub fn from_keys<'a, 'py>(
    py: Python<'py>,
    keys: impl IntoIterator<Item = &'a Key>,
) -> PyResult<Vec<Object<'py>>> {
    let convert = |key: &Key| match key {
        Key::Index(index) => index.into_bound_py_any(py),
        Key::Pickled(bytes) => PyBytes::new(py, bytes).into_bound_py_any(py),
    };
    keys.into_iter().map(convert).collect()
}

#[derive(FromPyObject)]
pub struct PyOrigin<'py> {
    keys: Vec<Object<'py>>,
    seeds: Vec<u64>,
    rows: Option<Vec<u32>>,
}

impl PyOrigin<'_> {
    pub fn convert(self, pickle: &Object<'_>) -> PyResult<Origin> {
        let pairs = to_keys(&self.keys, pickle)?.into_iter().zip(self.seeds);
        Ok(Origin { items: pairs.map(|(key, seed)| Item { key, seed }).collect(), rows: self.rows })
    }
}

pub fn from_origin(py: Python<'_>, Origin { items, rows }: Origin) -> PyResult<Object<'_>> {
    let seeds: Vec<_> = items.iter().map(|item| item.seed).collect();
    named(py, "Origin", (from_keys(py, items.iter().map(|item| &item.key))?, seeds, rows))
}

pub fn from_pieces(py: Python<'_>, pieces: Vec<Piece>) -> PyResult<Vec<Object<'_>>> {
    let convert = |Piece { schema, rows, columns }| {
        let (memory, lengths): (Vec<_>, Vec<_>) =
            columns.into_iter().map(|column| (Memory::from(column.bytes), column.lengths)).unzip();
        named(py, "Piece", (schema, rows, memory, lengths))
    };
    pieces.into_iter().map(convert).collect()
}

/// The seeds that `Session.request_fixed` gives these keys.
#[pyfunction]
pub fn sample_seeds(
    keys: Vec<Object<'_>>,
    pickle: Object<'_>,
    seed: u64,
    position: u64,
    seeds_together: bool,
) -> PyResult<Vec<u64>> {
    let items = potluck_hub::seeds::items(to_keys(&keys, &pickle)?, seed, position, seeds_together);
    Ok(items.iter().map(|item| item.seed).collect())
}
