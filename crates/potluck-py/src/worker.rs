//! A worker's end of the protocol.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_hub::client::{self, Wake};
use potluck_hub::protocol::{Cause, Notes, Origin, Work};
use potluck_shm::block::{Column, Header, Layout};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::descriptor::duplicate;
use crate::errors::OrRaise;
use crate::memory::Memory;
use crate::messages::{Object, from_origin, from_pieces, named};
use crate::process_local::ProcessLocal;

#[derive(FromPyObject)]
enum Width {
    Dense(u64),
    Ragged(Vec<u64>),
}

/// `Notes` in `_messages.py`.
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
        let task = match self.with(py, |worker| worker.next(timeout))? {
            Wake::Idle => return Ok(None),
            Wake::Dismissed => named(py, "Dismissed", ()),
            Wake::Work(Work::Fetch { items, collate_seed, deadly, one_by_one }, start) => {
                let origin = from_origin(py, Origin { items, rows: None })?;
                named(
                    py,
                    "Fetch",
                    (origin, collate_seed, deadly, one_by_one, start.map(|it| it.into_vec())),
                )
            }
            Wake::Work(Work::Collate { parts, seed }, _) => {
                let Some(pieces) = self.with(py, |worker| worker.gather(&parts))? else {
                    return Ok(None);
                };
                named(py, "Collate", (from_pieces(py, pieces)?, seed))
            }
            Wake::Work(Work::Check { parts, origin }, _) => {
                let Some(pieces) = self.with(py, |worker| worker.gather(&parts))? else {
                    return Ok(None);
                };
                named(py, "Check", (from_pieces(py, pieces)?, from_origin(py, origin)?))
            }
            Wake::Work(Work::Stream { rows, collate, pass }, start) => {
                named(py, "Draw", (rows, collate, pass, start.map(|it| it.into_vec())))
            }
            Wake::Work(Work::CheckFiles(notes), _) => {
                named(py, "CheckFiles", (Vec::from_iter(notes.iter().map(|note| &note[..])),))
            }
        };
        task.map(Some)
    }

    /// The descriptors on which work may arrive. Any other call may change them.
    fn sockets(&self) -> PyResult<Vec<RawFd>> {
        let worker = self.0.get()?.lock().map_err(|_| broken()).or_raise()?;
        Ok(worker.sockets().map(|socket| socket.as_raw_fd()).collect())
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
        failed: BTreeMap<u32, Vec<u8>>,
        error: Option<Vec<u8>>,
        notes: PyNotes<'_>,
    ) -> PyResult<()> {
        let failed: Vec<_> = failed.into_iter().map(|(row, error)| (row, error.into())).collect();
        let samples = (!failed.is_empty()).then_some(Cause::Samples(failed));
        let failure = error.map(|error| Cause::Task(error.into())).or(samples);
        let notes = notes.into();
        self.with(py, |worker| worker.finish(failure, notes))
    }
}

#[pyfunction]
pub fn die_with(pid: u32) -> PyResult<()> {
    client::die_with(pid).or_raise()
}
