//! Binds the batch scheduler and the retrier that shared models run. Times are nanoseconds.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use potluck_core::ErrorKind;
use potluck_core::batching::{BatchScheduler, Options, PaddedBatch};
use potluck_core::retrier::Retrier;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::errors::OrRaise;

/// The fields of [`Options`], in their order, as a Python tuple.
#[derive(FromPyObject)]
pub struct BatchOptions(u32, u64, u32, Vec<u32>, bool);

impl From<BatchOptions> for Options {
    fn from(options: BatchOptions) -> Self {
        Self {
            max_batch_size: options.0,
            batch_timeout: Duration::from_nanos(options.1),
            max_enqueued_batches: options.2,
            allowed_batch_sizes: options.3,
            split: options.4,
        }
    }
}

/// A task, and the slice of its rows that goes into a batch.
type Input<'py> = (Py<PyAny>, Bound<'py, PySlice>);
/// A task, its slice of a batch's results, and whether those are its last.
type Output<'py> = (Py<PyAny>, Bound<'py, PySlice>, bool);

/// Queues are numbers here. The caller holds a lock around every call.
#[pyclass(module = "potluck._native")]
pub struct SchedulerCore(BatchScheduler<u64, Arc<Py<PyAny>>>);

#[pymethods]
impl SchedulerCore {
    #[new]
    fn new(options: BatchOptions) -> PyResult<Self> {
        BatchScheduler::new(options.into()).map(Self).or_raise()
    }

    fn schedule(&mut self, queue: u64, task: Py<PyAny>, size: u32, now: u64) -> PyResult<()> {
        self.0.schedule(queue, &Arc::new(task), size, Duration::from_nanos(now)).or_raise()
    }

    /// The next batch that is due. It leaves out the pieces for which
    /// `is_wanted(task, is_first_piece)` is false, so it may be empty.
    fn next_batch<'py>(
        &mut self,
        now: u64,
        is_wanted: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Vec<Input<'py>>, Vec<Output<'py>>)>> {
        let Some(pieces) = self.0.next_batch(Duration::from_nanos(now)) else { return Ok(None) };
        let mut wanted = Vec::new();
        for piece in pieces {
            if is_wanted.call1((&*piece.task, piece.rows.start == 0))?.is_truthy()? {
                wanted.push(piece);
            }
        }
        let (py, batch) = (is_wanted.py(), PaddedBatch::new(wanted, self.0.options()));
        let slice = |rows: Range<u32>| PySlice::new(py, rows.start as isize, rows.end as isize, 1);
        let inputs = batch.inputs().map(|(task, rows)| (task.clone_ref(py), slice(rows)));
        let outputs =
            batch.outputs().map(|(it, rows)| (it.task.clone_ref(py), slice(rows), it.is_last));
        Ok(Some((inputs.collect(), outputs.collect())))
    }

    fn due(&self) -> Option<u128> {
        self.0.due().map(|due| due.as_nanos())
    }

    fn close(&mut self) {
        self.0.close();
    }

    fn num_enqueued(&self) -> usize {
        self.0.num_enqueued()
    }

    fn capacity(&self) -> u64 {
        self.0.capacity()
    }

    fn max_task_size(&self) -> u64 {
        self.0.options().max_task_size()
    }
}

/// How long to pause after `Unavailable`, or `None` to give up.
#[pyfunction]
fn retry_pause(max_time: u64, delay: u64, elapsed: u64) -> Option<u128> {
    let [max_time, delay, elapsed] = [max_time, delay, elapsed].map(Duration::from_nanos);
    let pause = Retrier { max_time, delay }.pause(ErrorKind::Unavailable, elapsed);
    pause.map(|pause| pause.as_nanos())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<SchedulerCore>()?;
    module.add_function(wrap_pyfunction!(retry_pause, module)?)
}
