//! The one place where Rust errors become the exceptions of `potluck.errors`.

use potluck_core::{Error, ErrorKind};
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(potluck.errors, InvalidArgument);
import_exception!(potluck.errors, Unavailable);
import_exception!(potluck.errors, Cancelled);
import_exception!(potluck.errors, Internal);

pub fn to_python(Error { kind, message }: Error) -> PyErr {
    match kind {
        ErrorKind::InvalidArgument => InvalidArgument::new_err(message),
        ErrorKind::Unavailable => Unavailable::new_err(message),
        ErrorKind::Cancelled => Cancelled::new_err(message),
        ErrorKind::Internal => Internal::new_err(message),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}
