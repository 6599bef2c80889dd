//! The native half of `potluck.TaskPool`.
//!
//! Tasks are tickets here. Comparing workers and handles runs the user's code, which
//! may raise or come back to the pool, so Python does that between calls.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use potluck_core::task_pool::TaskPool;
use pyo3::prelude::*;

#[pyclass(frozen, module = "potluck._native")]
#[derive(Default)]
pub struct TaskPoolCore(Mutex<TaskPool<u64, ()>>);

impl TaskPoolCore {
    fn pool(&self) -> MutexGuard<'_, TaskPool<u64, ()>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl TaskPoolCore {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&self, ticket: u64) {
        self.pool().add(ticket, ());
    }

    fn pending(&self) -> Vec<u64> {
        self.pool().pending().iter().map(|(ticket, ())| *ticket).collect()
    }

    #[getter]
    fn count(&self) -> usize {
        self.pool().pending().len()
    }

    #[getter]
    fn queued(&self) -> usize {
        self.pool().queued()
    }

    fn take(&self, ticket: u64) -> bool {
        self.pool().take(|other, ()| *other == ticket).is_some()
    }

    fn finish(&self, tickets: HashSet<u64>) {
        self.pool().finish(|ticket, ()| tickets.contains(ticket));
    }

    fn next_finished(&self) -> Option<u64> {
        self.pool().next_finished().map(|(ticket, ())| ticket)
    }

    fn drop_tasks(&self, tickets: HashSet<u64>) -> Vec<u64> {
        let dropped = self.pool().reset_workers(|ticket| !tickets.contains(ticket));
        dropped.into_iter().map(|(ticket, ())| ticket).collect()
    }
}
