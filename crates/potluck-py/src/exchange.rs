//! Puts stand-ins in the place of some functions, and takes them out again.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

/// Each item of `changes` is a dict or a class, a name, an old value and a new one. The new value
/// is assigned wherever the name has the old one. Returns whether that was so everywhere.
///
/// This runs twice for each miss of the cache, where a loop in Python would take ten times as long.
#[pyfunction]
pub fn exchange(changes: &Bound<'_, PyList>) -> PyResult<bool> {
    let mut has_all = true;
    for change in changes {
        let change = change.cast_into::<PyTuple>()?;
        let (owner, name) = (change.get_borrowed_item(0)?, change.get_borrowed_item(1)?);
        let (old, new) = (change.get_borrowed_item(2)?, change.get_borrowed_item(3)?);
        let name = name.cast::<PyString>()?;
        let namespace = owner.cast::<PyDict>().ok();
        let current = match &namespace {
            Some(namespace) => namespace.get_item(name)?,
            None => owner.getattr(pyo3::intern!(changes.py(), "__dict__"))?.get_item(name).ok(),
        };
        match namespace {
            _ if !current.is_some_and(|current| current.is(old)) => has_all = false,
            Some(namespace) => namespace.set_item(name, new)?,
            None => owner.setattr(name, new)?,
        }
    }
    Ok(has_all)
}
