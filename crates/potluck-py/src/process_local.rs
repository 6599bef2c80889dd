use potluck_core::Error;
use potluck_shm::generation;
use pyo3::PyResult;

use crate::errors::to_python;

/// A value that a forked child neither uses nor drops. Its threads are gone there, its
/// locks may be held, and its descriptors and mappings may have become something else.
pub struct ProcessLocal<T> {
    value: Option<T>,
    generation: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), generation: generation() }
    }

    pub fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| self.generation == generation());
        let inherited = "this pass was begun before a fork; call iter(loader) again in the child";
        value.ok_or_else(|| to_python(Error::invalid(inherited)))
    }

    pub fn get_mut(&mut self) -> PyResult<&mut T> {
        let value = self.value.as_mut().filter(|_| self.generation == generation());
        value.ok_or_else(|| to_python(Error::invalid("this call was begun before a fork")))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            std::mem::forget(self.value.take());
        }
    }
}
