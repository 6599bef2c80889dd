//! Reads the attributes of the instances in a table without running any of the user's code.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

/// Where the instances of one class keep their state. See `RowLayout` in Python.
#[derive(FromPyObject)]
pub struct RowLayout<'py> {
    pub slots: Vec<Bound<'py, PyString>>,
    pub has_dict: bool,
    /// The names in the first instance's `__dict__`.
    pub names: Vec<Bound<'py, PyString>>,
    /// Whether `read_inline` may be used.
    pub may_be_inline: bool,
}

impl<'py> RowLayout<'py> {
    /// Appends the values of `names` to `values`, and says whether they are all that `row` holds.
    ///
    /// Since Python 3.11 an instance has no `__dict__` until it is asked for one, and making one
    /// for each row would cost more time and memory than the rest of the walk. So the attributes
    /// are read by name, and checked against what the garbage collector sees in the instance.
    pub fn read_inline(
        &self,
        row: &Bound<'py, PyAny>,
        values: &mut Vec<Bound<'py, PyAny>>,
    ) -> bool {
        if !self.may_be_inline {
            return false;
        }
        let mut held = referents(row);
        // An instance also refers to its class.
        if held.count != self.names.len() + 1 {
            return false;
        }
        for name in &self.names {
            let Some(value) = stored_attribute(row, name) else { return false };
            held.address_sum = held.address_sum.wrapping_sub(value.as_ptr() as usize);
            values.push(value);
        }
        held.address_sum == row.get_type_ptr() as usize
    }

    /// Like `read_inline`, for an instance that has a `__dict__`.
    pub fn read_dict(
        &self,
        dict: &Bound<'py, PyDict>,
        values: &mut Vec<Bound<'py, PyAny>>,
    ) -> bool {
        dict.len() == self.names.len()
            && self.names.iter().all(|name| {
                dict.get_item(name).ok().flatten().map(|value| values.push(value)).is_some()
            })
    }
}

/// `object.__getattribute__(row, name)`, or `None` if there is no such attribute.
pub fn stored_attribute<'py>(
    row: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> Option<Bound<'py, PyAny>> {
    // SAFETY: Both objects are alive and the GIL is held. The call returns a new reference, or
    // null with an exception set.
    unsafe {
        let value = ffi::PyObject_GenericGetAttr(row.as_ptr(), name.as_ptr());
        if value.is_null() {
            ffi::PyErr_Clear();
        }
        Bound::from_owned_ptr_or_opt(row.py(), value)
    }
}

pub fn instance_dict<'py>(row: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    // SAFETY: The object is alive and the GIL is held. The call returns a new reference, or null
    // with an exception set.
    let dict = unsafe {
        let dict = ffi::PyObject_GenericGetDict(row.as_ptr(), std::ptr::null_mut());
        Bound::from_owned_ptr_or_err(row.py(), dict)?
    };
    Ok(dict.cast_into::<PyDict>()?)
}

/// A dict's entries. PyO3's own iterator panics if another thread resizes the dict meanwhile.
pub fn entries<'py>(
    dict: &Bound<'py, PyDict>,
) -> impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let (mut key, mut value) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: `dict` is a dict and the GIL is held. `PyDict_Next` checks the position against
        // the dict's present size, and its borrowed references are owned before other code runs.
        unsafe {
            (ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) != 0).then(|| {
                (
                    Bound::from_borrowed_ptr(dict.py(), key),
                    Bound::from_borrowed_ptr(dict.py(), value),
                )
            })
        }
    })
}

pub fn reference_count(value: &Bound<'_, PyAny>) -> isize {
    // SAFETY: The object is alive and the GIL is held.
    unsafe { ffi::Py_REFCNT(value.as_ptr()) }
}

struct Referents {
    count: usize,
    address_sum: usize,
}

/// Sums up the objects that `gc.get_referents(row)` would list.
fn referents(row: &Bound<'_, PyAny>) -> Referents {
    unsafe extern "C" fn visit(object: *mut ffi::PyObject, total: *mut c_void) -> c_int {
        // SAFETY: `total` is the pointer that `referents` passes below, and nothing else uses it.
        let total = unsafe { &mut *total.cast::<Referents>() };
        total.count += 1;
        total.address_sum = total.address_sum.wrapping_add(object as usize);
        0
    }
    let mut total = Referents { count: 0, address_sum: 0 };
    // SAFETY: The slot holds null or a `traverseproc` that accepts instances of this class. It
    // runs no Python code, and the GIL is held.
    unsafe {
        let slot = ffi::PyType_GetSlot(row.get_type_ptr(), ffi::Py_tp_traverse);
        if let Some(traverse) = std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot)
        {
            traverse(row.as_ptr(), visit, (&raw mut total).cast());
        }
    }
    total
}
