//! The native half of `potluck.SharedWindow`.

use std::sync::OnceLock;

use potluck_core::shared_window::{SharedWindow, Source, Stats};
use potluck_core::{Error, ErrorKind};
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::errors::to_python;

/// A callable that returns `(element, bytes)`, or `None` after the last.
struct Producer(Py<PyAny>);

enum Failure {
    Window(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Window(error)
    }
}

impl Source for Producer {
    type Element = Py<PyAny>;
    type Error = Failure;

    fn next(&self) -> Result<Option<(Py<PyAny>, u64)>, Failure> {
        Python::attach(|py| self.0.bind(py).call0()?.extract()).map_err(Failure::Python)
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct WindowCore {
    window: SharedWindow<Producer>,
    cancelled_with: OnceLock<Py<PyAny>>,
}

#[pymethods]
impl WindowCore {
    #[new]
    fn new(produce: Py<PyAny>, max_bytes: u64) -> Self {
        let window = SharedWindow::new(Producer(produce), max_bytes);
        Self { window, cancelled_with: OnceLock::new() }
    }

    fn get(&self, py: Python<'_>, trainer_id: &str) -> PyResult<Py<PyAny>> {
        let signals = || Python::attach(|py| py.check_signals()).map_err(Failure::Python);
        match py.detach(|| self.window.get_interruptibly(trainer_id, signals)) {
            Ok(Some(element)) => Ok(element.clone_ref(py)),
            Ok(None) => Err(PyStopIteration::new_err(())),
            Err(Failure::Python(error)) => Err(error),
            Err(Failure::Window(error)) => match self.cancelled_with.get() {
                Some(exception) if error.kind == ErrorKind::Cancelled => {
                    // One exception is raised many times; its traceback must not pile up.
                    let exception = exception.bind(py);
                    exception.setattr("__traceback__", py.None())?;
                    Err(PyErr::from_value(exception.clone()))
                }
                _ => Err(to_python(error)),
            },
        }
    }

    fn cancel(&self, exception: Py<PyAny>) {
        if self.cancelled_with.set(exception).is_ok() {
            self.window.cancel(Error::cancelled("the window was cancelled"));
        }
    }

    #[getter]
    fn cancelled(&self) -> bool {
        self.window.is_cancelled()
    }

    fn stats(&self) -> (u64, u64, u64) {
        let Stats { hits, misses, bytes } = self.window.stats();
        (hits, misses, bytes)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.window.source().0)?;
        visit.call(self.cancelled_with.get())
    }
}
