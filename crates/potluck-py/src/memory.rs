//! Rust's memory as NumPy sees it. An array over a [`Memory`] keeps it alive.

use numpy::{PyArray1, PyArrayMethods, PyUntypedArrayMethods};
use potluck_core::Error;
use potluck_shm::{Buffer, View, copy_part};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{intern, pyclass};

use crate::errors::OrRaise;
use crate::process_local::ProcessLocal;

enum Owner {
    Buffer(Buffer),
    Shared(ProcessLocal<View>),
}

#[pyclass(frozen, module = "potluck._native")]
pub struct Memory(Owner);

impl From<Buffer> for Memory {
    fn from(buffer: Buffer) -> Self {
        Self(Owner::Buffer(buffer))
    }
}

impl From<View> for Memory {
    fn from(view: View) -> Self {
        Self(Owner::Shared(ProcessLocal::new(view)))
    }
}

impl Memory {
    fn place(&self) -> PyResult<(usize, usize)> {
        match &self.0 {
            Owner::Buffer(buffer) => Ok((buffer.address(), buffer.len())),
            Owner::Shared(view) => view.get().map(|view| (view.address(), view.len())),
        }
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn nbytes(&self) -> PyResult<usize> {
        Ok(self.place()?.1)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (address, len) = self.place()?;
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "typestr"), intern!(py, "|u1"))?;
        interface.set_item(intern!(py, "shape"), (len,))?;
        interface.set_item(intern!(py, "data"), (address, false))?;
        Ok(interface)
    }

    /// The object that lent this memory, if it is not Potluck's own.
    #[getter]
    fn lender(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        let Owner::Buffer(buffer) = &self.0 else { return None };
        Some(buffer.lender()?.downcast_ref::<Py<PyAny>>()?.clone_ref(py))
    }
}

/// Fills `column` with the bytes of `rows`, one after the other.
#[pyfunction]
#[allow(unsafe_code)]
pub fn copy_rows(
    rows: Vec<Bound<'_, PyArray1<u8>>>,
    column: &Bound<'_, PyArray1<u8>>,
) -> PyResult<()> {
    let span =
        |array: &Bound<'_, PyArray1<u8>>| array.data().addr()..array.data().addr() + array.len();
    let (whole, mut to) = (span(column), column.data());
    let is_apart = |row| span(row).end <= whole.start || whole.end <= span(row).start;
    let fits = column.is_contiguous()
        && rows.iter().all(|row| row.is_contiguous() && is_apart(row))
        && rows.iter().map(|row| row.len()).sum::<usize>() == whole.len();
    if !fits {
        return Err(Error::internal("the rows do not fit their column")).or_raise();
    }
    let _writable = column.try_readwrite()?;
    for row in &rows {
        // SAFETY: the arrays are contiguous and apart, and the rows add up to the column. They
        // stay in place, because the GIL is held.
        unsafe { copy_part(row.data(), to, row.len(), whole.len()) };
        to = to.wrapping_add(row.len());
    }
    Ok(())
}

#[pyfunction]
pub fn keep_freed_memory() {
    potluck_shm::keep_freed_memory();
}
