//! The native halves of `BatchScheduler` and `Retrier`. Times are nanoseconds.

use std::time::Duration;

use potluck_core::ErrorKind;
use potluck_core::batching::{BatchScheduler, Options, Piece};
use potluck_core::retrier::Retrier;
use pyo3::prelude::*;

use crate::errors::OrRaise;

#[pyclass(frozen, module = "potluck._native")]
pub struct BatchOptions(pub Options);

#[pymethods]
impl BatchOptions {
    #[new]
    fn new(
        max_batch_size: u32,
        batch_timeout: u64,
        max_enqueued_batches: u32,
        allowed_batch_sizes: Vec<u32>,
        split: bool,
    ) -> PyResult<Self> {
        let batch_timeout = Duration::from_nanos(batch_timeout);
        let options = Options {
            max_batch_size,
            batch_timeout,
            max_enqueued_batches,
            allowed_batch_sizes,
            split,
        };
        options.check().or_raise()?;
        Ok(Self(options))
    }

    #[getter]
    fn max_task_size(&self) -> u64 {
        self.0.max_task_size()
    }

    #[getter]
    fn queue_size(&self) -> u64 {
        self.0.queue_size()
    }

    fn padded(&self, rows: u32) -> u32 {
        self.0.padded(rows)
    }
}

/// The rows of one task that are in a batch.
#[pyclass(frozen, get_all, module = "potluck._native")]
pub struct BatchPiece {
    ticket: u64,
    start: u32,
    stop: u32,
    is_last: bool,
}

/// Queues and tasks are numbers here. The caller holds a lock.
#[pyclass(module = "potluck._native")]
pub struct SchedulerCore(BatchScheduler<u64, u64>);

#[pymethods]
impl SchedulerCore {
    #[new]
    fn new(options: &BatchOptions) -> PyResult<Self> {
        BatchScheduler::new(options.0.clone()).map(Self).or_raise()
    }

    fn schedule(&mut self, queue: u64, ticket: u64, size: u32, now: u64) -> PyResult<()> {
        self.0.schedule(queue, &ticket, size, Duration::from_nanos(now)).or_raise()
    }

    fn next_batch(&mut self, now: u64) -> Option<Vec<BatchPiece>> {
        let named = |Piece { task, rows, is_last }| BatchPiece {
            ticket: task,
            start: rows.start,
            stop: rows.end,
            is_last,
        };
        Some(self.0.next_batch(Duration::from_nanos(now))?.into_iter().map(named).collect())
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
}

#[pyclass(frozen, module = "potluck._native")]
pub struct RetrierCore(pub Retrier);

#[pymethods]
impl RetrierCore {
    #[new]
    fn new(max_time: u64, delay: u64) -> Self {
        Self(Retrier {
            max_time: Duration::from_nanos(max_time),
            delay: Duration::from_nanos(delay),
        })
    }

    /// How long to pause after `Unavailable`, or `None` to give up.
    fn pause(&self, elapsed: u64) -> Option<u128> {
        let pause = self.0.pause(ErrorKind::Unavailable, Duration::from_nanos(elapsed));
        pause.map(|pause| pause.as_nanos())
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<BatchOptions>()?;
    module.add_class::<BatchPiece>()?;
    module.add_class::<SchedulerCore>()?;
    module.add_class::<RetrierCore>()?;
    Ok(())
}
