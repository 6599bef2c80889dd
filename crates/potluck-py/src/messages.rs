//! Converts between the protocol's types and the named tuples of `potluck/_support/messages.py`.

use std::collections::BTreeMap;

use potluck_hub::protocol::{Cause, Item, Key, Origin, Verdict};
use potluck_shm::Piece;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyInt, PyString};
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

/// `Cause` in `messages.py`. Each of its named tuples is known by its fields.
#[derive(FromPyObject)]
pub enum PyCause<'py> {
    RowErrors { errors: BTreeMap<u32, Vec<u8>> },
    TaskError { error: Vec<u8> },
    Verdict { difference: Bound<'py, PyString>, repeats: bool },
    FileChanged { change: Bound<'py, PyString> },
    WorkersDie([u8; 0]),
}

impl From<PyCause<'_>> for Cause {
    fn from(cause: PyCause<'_>) -> Self {
        // A text may hold a file's name, which need not be valid Unicode.
        let text = |text: Bound<'_, PyString>| text.to_string_lossy().into_owned();
        match cause {
            PyCause::RowErrors { errors } => {
                Self::Samples(errors.into_iter().map(|(row, error)| (row, error.into())).collect())
            }
            PyCause::TaskError { error } => Self::Task(error.into()),
            PyCause::Verdict { difference, repeats } => {
                Self::Differs(Verdict { difference: text(difference), repeats })
            }
            PyCause::FileChanged { change } => Self::FileChanged(text(change)),
            PyCause::WorkersDie([]) => Self::Deadly,
        }
    }
}

pub fn from_cause(py: Python<'_>, cause: Cause) -> PyResult<Object<'_>> {
    match cause {
        Cause::Samples(failed) => {
            let errors = failed.into_iter().map(|(row, error)| (row, error.into_vec()));
            named(py, "RowErrors", (BTreeMap::from_iter(errors),))
        }
        Cause::Task(error) => named(py, "TaskError", (&error[..],)),
        Cause::Differs(Verdict { difference, repeats }) => {
            named(py, "Verdict", (difference, repeats))
        }
        Cause::FileChanged(change) => named(py, "FileChanged", (change,)),
        Cause::Deadly => named(py, "WorkersDie", ()),
    }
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
