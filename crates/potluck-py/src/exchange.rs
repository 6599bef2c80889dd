//! Puts stand-ins in the place of functions and classes, and takes them out again.

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};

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

/// Gives an instance of a built-in class, such as a dict, a subclass of that class, or takes that
/// away again. Python refuses to assign `__class__` there. The subclass must add no fields.
#[pyfunction]
#[allow(unsafe_code)]
pub fn set_class(object: &Bound<'_, PyAny>, new: &Bound<'_, PyType>) -> PyResult<()> {
    let old = object.get_type();
    let is_same_in = |name: &str| old.getattr(name)?.eq(new.getattr(name)?);
    let is_related = old.getattr("__base__")?.is(new) || new.getattr("__base__")?.is(&old);
    for name in ["__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__"] {
        if !is_related || !is_same_in(name)? {
            return Err(PyTypeError::new_err("the two classes differ in their instances' layout"));
        }
    }
    // SAFETY: the GIL is held, and both classes describe the same memory, as was checked above. An
    // instance owns a reference to its class only if that is a heap type. `old` keeps the old
    // class alive until the end of this function.
    unsafe {
        let is_heap_type = |class| ffi::PyType_GetFlags(class) & ffi::Py_TPFLAGS_HEAPTYPE != 0;
        if is_heap_type(new.as_type_ptr()) {
            ffi::Py_INCREF(new.as_ptr());
        }
        (*object.as_ptr()).ob_type = new.as_type_ptr();
        if is_heap_type(old.as_type_ptr()) {
            ffi::Py_DECREF(old.as_ptr());
        }
    }
    Ok(())
}
