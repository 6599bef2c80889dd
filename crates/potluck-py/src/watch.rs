//! Tells in a few microseconds whether any of some Python objects has changed.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, ffi};

/// Tuples that lie deeper than this in a watched value count as changed.
const MAX_DEPTH: u32 = 8;

/// Watches dicts and lists for the objects that they hold, a weak reference for its object's class
/// and `__dict__`, and anything else through a function without arguments that reads it.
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
                held.push(item.to_owned().unbind());
                true
            });
            (source.unbind(), held)
        };
        Self { sources: sources.into_iter().map(note).collect() }
    }

    fn has_changed(&self, py: Python<'_>) -> bool {
        !self.sources.iter().all(|(source, held)| {
            let mut held = held.iter();
            let is_held = |item: Borrowed<'_, '_, PyAny>| {
                held.next().is_some_and(|old| {
                    old.as_ptr() == item.as_ptr() || is_equal(old.bind(py), &item, MAX_DEPTH)
                })
            };
            each_item(source.bind(py), is_held) && held.next().is_none()
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let mut all = self.sources.iter().flat_map(|(source, held)| held.iter().chain([source]));
        all.try_for_each(|object| visit.call(object))
    }
}

/// Calls `visit` with what `source` holds, for as long as it returns true. `visit` must run no
/// Python code. The items are borrowed, since counting references would take most of the time.
#[allow(unsafe_code)]
fn each_item<'py>(
    source: &Bound<'py, PyAny>,
    mut visit: impl FnMut(Borrowed<'_, 'py, PyAny>) -> bool,
) -> bool {
    let (py, container) = (source.py(), source.as_ptr());
    if let Ok(list) = source.cast::<PyList>() {
        // SAFETY: the GIL is held and no Python code runs, so the list keeps its length and items.
        let item = |at| unsafe { Borrowed::from_ptr(py, ffi::PyList_GetItem(container, at)) };
        (0..list.len() as isize).all(|at| visit(item(at)))
    } else if source.is_instance_of::<PyDict>() {
        let (mut at, mut key, mut value) = (0, null_mut(), null_mut());
        // SAFETY: as above, the dict keeps its items, to which the call sets the two pointers.
        unsafe {
            while ffi::PyDict_Next(container, &mut at, &mut key, &mut value) != 0 {
                if !(visit(Borrowed::from_ptr(py, key)) && visit(Borrowed::from_ptr(py, value))) {
                    return false;
                }
            }
        }
        true
    } else if let Ok(reference) = source.cast::<PyWeakrefReference>() {
        reference.upgrade().is_none_or(|object| {
            // SAFETY: the object is alive, and the call gives a new reference or sets an error.
            let state = unsafe {
                let state = ffi::PyObject_GenericGetDict(object.as_ptr(), null_mut());
                Bound::from_owned_ptr_or_err(py, state)
            };
            visit(object.get_type().as_any().as_borrowed())
                && state.map_or(true, |state| visit(state.as_borrowed()))
        })
    } else {
        // An attribute or a variable that has no value holds nothing.
        source.call0().map_or(true, |item| visit(item.as_borrowed()))
    }
}

/// A function that reads plain data makes new objects, so those count by value. An equal list or
/// dict does not count as the same, because the new one could then change without being watched.
fn is_equal(old: &Bound<'_, PyAny>, new: &Bound<'_, PyAny>, depth: u32) -> bool {
    if !old.get_type().is(new.get_type()) || depth == 0 {
        return false;
    }
    if let (Ok(old), Ok(new)) = (old.cast_exact::<PyFloat>(), new.cast::<PyFloat>()) {
        return old.value().to_bits() == new.value().to_bits();
    }
    if let (Ok(old), Ok(new)) = (old.cast_exact::<PyTuple>(), new.cast::<PyTuple>()) {
        let mut pairs = old.iter_borrowed().zip(new.iter_borrowed());
        return old.len() == new.len()
            && pairs.all(|(old, new)| old.is(new) || is_equal(&old, &new, depth - 1));
    }
    let is_scalar = new.is_exact_instance_of::<PyInt>()
        || new.is_exact_instance_of::<PyBytes>()
        || new.is_exact_instance_of::<PyString>();
    is_scalar && old.eq(new).unwrap_or(false)
}
