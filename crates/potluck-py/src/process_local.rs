use potluck_core::Error;
use pyo3::PyResult;

use crate::errors::to_python;

/// A value that a forked child neither uses nor drops. Its threads are gone there, its
/// locks may be held, and its descriptors and mappings may have become something else.
pub struct ProcessLocal<T> {
    value: Option<T>,
    pid: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), pid: std::process::id() }
    }

    pub fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| self.pid == std::process::id());
        let inherited = "this pass was begun before a fork; call iter(loader) again in the child";
        value.ok_or_else(|| to_python(Error::invalid(inherited)))
    }

    pub fn get_mut(&mut self) -> PyResult<&mut T> {
        let value = self.value.as_mut().filter(|_| self.pid == std::process::id());
        value.ok_or_else(|| to_python(Error::invalid("this call was begun before a fork")))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
