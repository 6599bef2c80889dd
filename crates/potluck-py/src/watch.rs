//! Tells in a few microseconds whether any of some Python objects has changed.

use std::num::NonZeroUsize;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

/// Watches dicts and lists for the very objects that they hold, and anything else through a
/// function without arguments that reads it. A pair of a list and a step stands for that slice.
#[pyclass(frozen, module = "potluck._native")]
pub struct Watch {
    /// Each source, with what it held when the watch was made. Holding those objects keeps their
    /// addresses from being reused.
    sources: Vec<(Py<PyAny>, Vec<Py<PyAny>>)>,
}

#[pymethods]
impl Watch {
    #[new]
    fn new(sources: Vec<Bound<'_, PyAny>>) -> Self {
        let note = |source: Bound<'_, PyAny>| {
            let mut held = Vec::new();
            each_item(&source, |item| {
                held.push(item.unbind());
                true
            });
            (source.unbind(), held)
        };
        Self { sources: sources.into_iter().map(note).collect() }
    }

    fn has_changed(&self, py: Python<'_>) -> bool {
        !self.sources.iter().all(|(source, held)| {
            let mut held = held.iter();
            let is_held = |item| held.next().is_some_and(|old| is_same(old.bind(py), &item));
            each_item(source.bind(py), is_held) && held.next().is_none()
        })
    }

    /// A watch of the same sources, as they are now.
    fn renewed(&self, py: Python<'_>) -> Self {
        Self::new(self.sources.iter().map(|(source, _)| source.bind(py).clone()).collect())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let mut all = self.sources.iter().flat_map(|(source, held)| held.iter().chain([source]));
        all.try_for_each(|object| visit.call(object))
    }
}

/// Calls `visit` with what `source` holds, for as long as it returns true. `visit` must run no
/// Python code, so that no other thread can resize a dict meanwhile.
fn each_item<'py>(
    source: &Bound<'py, PyAny>,
    mut visit: impl FnMut(Bound<'py, PyAny>) -> bool,
) -> bool {
    if let Ok(dict) = source.cast::<PyDict>() {
        dict.iter().all(|(key, value)| visit(key) && visit(value))
    } else if let Ok(list) = source.cast::<PyList>() {
        list.iter().all(visit)
    } else if source.is_exact_instance_of::<PyTuple>()
        && let Ok((list, step)) = source.extract::<(Bound<'py, PyList>, NonZeroUsize)>()
    {
        (0..list.len()).step_by(step.get()).all(|at| list.get_item(at).is_ok_and(&mut visit))
    } else {
        // An attribute or a variable that has no value holds nothing.
        source.call0().map_or(true, visit)
    }
}

/// Integers and bytes count by value, because a function that reads them makes new ones.
fn is_same(old: &Bound<'_, PyAny>, new: &Bound<'_, PyAny>) -> bool {
    let is_plain = || new.is_exact_instance_of::<PyInt>() || new.is_exact_instance_of::<PyBytes>();
    old.is(new) || (is_plain() && old.get_type().is(new.get_type()) && old.eq(new).unwrap_or(false))
}
