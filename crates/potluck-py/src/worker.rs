//! A worker's end of the protocol.

use std::sync::Mutex;
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_hub::client::{self, Wake};
use potluck_hub::protocol::{Cause, Notes, Origin, Task, TaskKind};
use potluck_shm::block::{Column, Header, Layout};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::descriptor::duplicate;
use crate::errors::OrRaise;
use crate::memory::Memory;
use crate::messages::{Object, PyCause, from_origin, from_pieces, named};
use crate::process_local::ProcessLocal;

#[derive(FromPyObject)]
enum Width {
    Dense(u64),
    Ragged(Vec<u64>),
}

/// `Notes` in `messages.py`.
#[derive(FromPyObject)]
struct PyNotes<'py>(Bound<'py, PyBytes>, Bound<'py, PyBytes>, Bound<'py, PyBytes>);

impl From<PyNotes<'_>> for Notes {
    fn from(PyNotes(lane_state, files, kept): PyNotes<'_>) -> Self {
        let [lane_state, files, kept] = [lane_state, files, kept].map(|it| it.as_bytes().to_vec());
        let kept_files = if kept.is_empty() { Vec::new() } else { vec![kept.into()] };
        Self { lane_state: lane_state.into(), files: files.into(), kept_files }
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct Worker(ProcessLocal<Mutex<client::Worker>>);

impl Worker {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut client::Worker) -> Result<T> + Send,
    ) -> PyResult<T> {
        let worker = self.0.get()?;
        py.detach(|| act(&mut *worker.lock().map_err(|_| broken())?)).or_raise()
    }
}

fn broken() -> Error {
    Error::internal("the worker broke")
}

#[pymethods]
impl Worker {
    #[new]
    fn new(control: i32) -> PyResult<Self> {
        let worker = duplicate(control).and_then(client::Worker::new).or_raise()?;
        Ok(Self(ProcessLocal::new(Mutex::new(worker))))
    }

    /// The current task, or `None` if there is none yet.
    fn next<'py>(&self, py: Python<'py>, wait: bool) -> PyResult<Option<Object<'py>>> {
        let timeout = (!wait).then_some(Duration::ZERO);
        let Task { kind, inputs, deadly, lane_start, .. } =
            match self.with(py, |worker| worker.next(timeout))? {
                Wake::Idle => return Ok(None),
                Wake::Dismissed => return named(py, "Dismissed", ()).map(Some),
                Wake::Task(task) => task,
            };
        let mut pieces = Vec::new();
        if !inputs.is_empty() {
            let Some(gathered) = self.with(py, |worker| worker.gather(&inputs))? else {
                return Ok(None);
            };
            pieces = from_pieces(py, gathered)?;
        }
        let lane_start = lane_start.map(|state| state.into_vec());
        let task = match kind {
            TaskKind::Fetch { items, collate_seed, one_by_one } => {
                let origin = from_origin(py, Origin { items, rows: None })?;
                named(py, "Fetch", (origin, collate_seed, deadly, one_by_one, lane_start))
            }
            TaskKind::Collate { seed } => named(py, "Collate", (pieces, seed)),
            TaskKind::Check(origin) => named(py, "Check", (pieces, from_origin(py, origin)?)),
            TaskKind::Stream { rows, collate, iteration } => {
                named(py, "ReadStream", (rows, collate, iteration, lane_start))
            }
            TaskKind::Endless { rows, .. } => named(py, "ReadEndless", (rows,)),
            TaskKind::CheckFiles(notes) => {
                named(py, "CheckFiles", (Vec::from_iter(notes.iter().map(|note| &note[..])),))
            }
        };
        task.map(Some)
    }

    fn progress(&self, py: Python<'_>) -> PyResult<Option<Memory>> {
        Ok(self.with(py, |worker| Ok(worker.progress()))?.map(Memory::from))
    }

    /// The block's memory and where each column starts, or `None` if the hub is gone.
    fn reserve<'py>(
        &self,
        py: Python<'py>,
        rows: u32,
        schema: Vec<u8>,
        columns: Vec<Width>,
    ) -> PyResult<Option<Object<'py>>> {
        let columns = columns.into_iter().map(|width| match width {
            Width::Dense(row_bytes) => Column::Dense(row_bytes),
            Width::Ragged(lengths) => Column::Ragged(lengths),
        });
        let layout = Layout::new(Header { rows, schema, columns: columns.collect() }).or_raise()?;
        let view = self.with(py, |worker| worker.reserve(&layout))?;
        let starts = Vec::from_iter(layout.starts());
        view.map(|view| named(py, "Reserved", (Memory::from(view), starts))).transpose()
    }

    fn finish(
        &self,
        py: Python<'_>,
        failure: Option<PyCause<'_>>,
        notes: PyNotes<'_>,
    ) -> PyResult<()> {
        let (failure, notes) = (failure.map(Cause::from), notes.into());
        self.with(py, |worker| worker.finish(failure, notes))
    }
}

#[pyfunction]
pub fn die_with(pid: u32) -> PyResult<()> {
    client::die_with(pid).or_raise()
}
