//! A worker's end of the protocol.

use std::sync::Mutex;
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_hub::client::{self, Wake};
use potluck_hub::protocol::{
    Answer, Cause, LaneName, LaneStatus, Mark, Notes, Origin, StepReport, StreamStep, Task,
    TaskKind,
};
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
struct PyNotes<'py> {
    lane_state: Bound<'py, PyBytes>,
    files: Bound<'py, PyBytes>,
    kept_files: Bound<'py, PyBytes>,
    stream_state: Bound<'py, PyBytes>,
    step: Option<PyStepReport<'py>>,
}

/// `StepReport` in `messages.py`.
#[derive(FromPyObject)]
struct PyStepReport<'py> {
    name: Option<(u64, u64, u64)>,
    may_take: bool,
    may_run_ahead: bool,
    position: u64,
    rows_read: u32,
    mark: Option<(bool, Bound<'py, PyBytes>)>,
    answer: Option<String>,
}

impl From<PyNotes<'_>> for Notes {
    fn from(notes: PyNotes<'_>) -> Self {
        let [lane_state, files, kept, stream_state] =
            [notes.lane_state, notes.files, notes.kept_files, notes.stream_state]
                .map(|it| it.as_bytes().to_vec());
        Self {
            lane_state: lane_state.into(),
            files: files.into(),
            kept_files: if kept.is_empty() { Vec::new() } else { vec![kept.into()] },
            stream_state: stream_state.into(),
            step: notes.step.map(|report| Box::new(report.into())),
        }
    }
}

impl From<PyStepReport<'_>> for StepReport {
    fn from(report: PyStepReport<'_>) -> Self {
        let PyStepReport { name, may_take, may_run_ahead, position, rows_read, mark, answer } =
            report;
        let name = name.map(|(worker, seeds, start)| LaneName { worker, seeds, start });
        Self {
            status: LaneStatus { name, may_take, may_run_ahead, position },
            rows_read,
            mark: mark
                .map(|(is_last, note)| Mark { is_last, note: note.as_bytes().to_vec().into() }),
            answer: answer.map(|it| if it == "offer" { Answer::Offer } else { Answer::Block }),
        }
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
        // A stream's step copies its inputs only if it has to collate them.
        if !inputs.is_empty() && !matches!(kind, TaskKind::StreamStep(_)) {
            let Some(gathered) = self.gather(py)? else { return Ok(None) };
            pieces = gathered;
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
            TaskKind::StreamStep(StreamStep { batch, received, offer }) => {
                let offer = Vec::from_iter(offer.iter().map(|note| &note[..]));
                let fields =
                    (batch.iteration, batch.first, batch.rows, received, offer, lane_start);
                named(py, "StreamStep", fields)
            }
            TaskKind::Endless { rows, .. } => named(py, "ReadEndless", (rows,)),
            TaskKind::CheckFiles(notes) => {
                named(py, "CheckFiles", (Vec::from_iter(notes.iter().map(|note| &note[..])),))
            }
        };
        task.map(Some)
    }

    /// The current task's inputs, or `None` if the hub is gone.
    fn gather<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Object<'py>>>> {
        self.with(py, client::Worker::gather)?.map(|pieces| from_pieces(py, pieces)).transpose()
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
