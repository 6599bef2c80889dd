use std::sync::Arc;

use potluck_hub::client;
use pyo3::prelude::*;

#[pyclass(frozen, module = "potluck._native")]
pub struct LoopStats(pub Arc<client::LoopStats>);

#[pymethods]
impl LoopStats {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn enter(&self) {
        self.0.enter();
    }

    fn leave(&self, samples: u64) {
        self.0.leave(samples);
    }

    fn begin(&self, number: Bound<'_, PyAny>, batches: u64, pass_batches: Option<u64>) {
        // `set_epoch` takes any integer, and no pass should fail over how it is displayed.
        self.0.begin(number.extract().unwrap_or(0), batches, pass_batches);
    }

    #[getter]
    fn waited_seconds(&self) -> f64 {
        self.0.activity().waited_seconds
    }
}
