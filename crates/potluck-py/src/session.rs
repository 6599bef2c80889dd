//! A trainer's session. Events cross as tuples that begin with their kind.

use std::ffi::OsString;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use potluck_core::Error;
use potluck_flight::GatewaySupervisor;
use potluck_hub::client::{self, Event, HubAddress, Received, Sharing};
use potluck_hub::protocol::{BatchId, Cause, Collation, Failures, Item, Loan, Pass, Request, Want};
use potluck_link::RuntimeDir;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::descriptor::duplicate;
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, to_python};
use crate::keys::{from_key, to_items, to_key};
use crate::loop_stats::LoopStats;
use crate::memory::to_pieces;
use crate::process_local::ProcessLocal;
use crate::worker::Worker;

type PendingTask = (Option<u32>, Vec<Py<PyAny>>);

#[pyclass(frozen, module = "potluck._native")]
pub struct Session {
    inner: ProcessLocal<client::Session>,
    sharing: Option<Sharing>,
    supervisor: ProcessLocal<Mutex<Option<GatewaySupervisor>>>,
}

/// `Sharing` in `_loader/feed.py`.
#[derive(FromPyObject)]
struct Feed {
    name: String,
    order: String,
    fingerprint: Vec<u8>,
    window_bytes: u64,
    parts: Vec<(String, String)>,
    samples: Option<u64>,
    endpoint: Option<Py<Endpoint>>,
    lends_only: bool,
}

fn address_of(
    feed: Option<Feed>,
    hub_command: Vec<OsString>,
) -> Result<(HubAddress, Option<GatewaySupervisor>), Error> {
    let Some(feed) = feed else { return Ok((HubAddress::Private { window_bytes: 0 }, None)) };
    let Feed { name, order, fingerprint, window_bytes, parts, samples, endpoint, lends_only } =
        feed;
    let directory = RuntimeDir::default_path();
    let sharing = Sharing {
        name,
        order,
        fingerprint,
        parts,
        window_bytes,
        lends_only,
        directory,
        hub_command,
    };
    match endpoint {
        Some(endpoint) => potluck_flight::route(&endpoint.get().0, sharing, samples),
        None => Ok((HubAddress::Shared(sharing), None)),
    }
}

impl Session {
    fn request(&self, want: Want, collate_seed: u64) -> PyResult<BatchId> {
        self.inner.get()?.request(Request { want, collate_seed }).or_raise()
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        feed: Option<Feed>,
        hub_command: Vec<OsString>,
        cursor: Option<(u64, u64)>,
    ) -> PyResult<Self> {
        let (address, supervisor) = py.detach(|| address_of(feed, hub_command)).or_raise()?;
        let sharing = address.sharing().cloned();
        let inner = ProcessLocal::new(client::Session::open(address, cursor).or_raise()?);
        Ok(Self { inner, sharing, supervisor: ProcessLocal::new(supervisor.into()) })
    }

    fn lend(&self, number: u32, pid: u32, control: i32, standby: bool, host: u32) -> PyResult<()> {
        self.inner
            .get()?
            .lend(Loan { number, pid, standby, host }, duplicate(control).or_raise()?)
            .or_raise()
    }

    fn report_death(&self, number: u32) -> PyResult<()> {
        self.inner.get().map(|session| session.report_death(number))
    }

    #[allow(unsafe_code)]
    fn lend_memory(
        &self,
        address: usize,
        size: usize,
        owner: Py<PyAny>,
        limit: usize,
    ) -> PyResult<()> {
        if let Some(start) = NonNull::new(address as *mut u8) {
            // SAFETY: the one caller passes the address and size of a tensor that it has just
            // allocated, and keeps no other reference to that tensor.
            unsafe { self.inner.get()?.buffers().lend(start, size, Box::new(owner), limit) };
        }
        Ok(())
    }

    fn report_from(&self, loop_stats: &LoopStats) -> PyResult<()> {
        self.inner.get().map(|session| session.report_from(loop_stats.0.clone()))
    }

    fn begin(&self, needs: Vec<Vec<u8>>, collation: &str, indivisible: bool) -> PyResult<()> {
        let collation = match collation {
            "rows" => Collation::Rows,
            "separate" => Collation::Separate,
            "fused" => Collation::Fused,
            other => return Err(to_python(Error::invalid(format!("no collation {other:?}")))),
        };
        let needs = needs.into_iter().map(Into::into).collect();
        self.inner.get()?.begin(Pass { needs, collation, indivisible }).or_raise()
    }

    fn request_any(&self, rows: u32, collate_seed: u64) -> PyResult<BatchId> {
        self.request(Want::Any(rows), collate_seed)
    }

    fn request_latest(&self, rows: u32, collate_seed: u64) -> PyResult<BatchId> {
        self.request(Want::Latest(rows), collate_seed)
    }

    fn request_stream(&self, worker: u32, rows: u32, stream: u64) -> PyResult<BatchId> {
        self.request(Want::Stream { worker, rows, pass: stream }, 0)
    }

    fn request_fixed(
        &self,
        keys: Vec<Bound<'_, PyAny>>,
        pickle: Bound<'_, PyAny>,
        seed: u64,
        position: u64,
        together: bool,
        collate_seed: u64,
    ) -> PyResult<BatchId> {
        self.request(Want::Fixed(to_items(&keys, &pickle, seed, position, together)?), collate_seed)
    }

    fn substitute(
        &self,
        batch: BatchId,
        substitutes: Vec<(u32, Bound<'_, PyAny>, u64)>,
        pickle: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let item =
            |(position, key, seed)| Ok((position, Item { key: to_key(&key, &pickle)?, seed }));
        let substitutes: PyResult<_> = substitutes.into_iter().map(item).collect();
        self.inner.get()?.substitute(batch, substitutes?).or_raise()
    }

    fn give_up(&self, batch: BatchId, indices: Vec<u32>) -> PyResult<bool> {
        self.inner.get()?.give_up(batch, &indices).or_raise()
    }

    /// The next event. `None` means that the time ran out, a signal came, or `standby` has mail.
    fn next(
        &self,
        py: Python<'_>,
        batch: Option<BatchId>,
        in_order: bool,
        timeout: f64,
        standby: Option<PyRef<'_, Worker>>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let session = self.inner.get()?;
        let mut event = session.poll(batch, in_order).or_raise()?;
        if event.is_none() {
            let standby = standby.as_ref().map(|worker| worker.shared()).transpose()?;
            let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
            let wait = || {
                let standby = standby.and_then(|worker| worker.lock().ok());
                if let Some(batch) = batch.filter(|_| standby.is_some()) {
                    session.announce_wait(batch)?;
                }
                session.wait(standby.iter().flat_map(|worker| worker.sockets()), timeout)
            };
            py.detach(wait).or_raise()?;
            // An event taken now would be lost if a signal handler raised on the way out.
            py.check_signals()?;
            event = session.poll(batch, in_order).or_raise()?;
        }
        event.map(|event| to_tuple(py, event)).transpose()
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<Option<PendingTask>> {
        let session = self.inner.get()?;
        let Some(pending_task) = py.detach(|| session.refresh()) else { return Ok(None) };
        let keys: PyResult<_> = pending_task.keys.iter().map(|key| from_key(py, key)).collect();
        Ok(Some((pending_task.worker_pid, keys?)))
    }

    fn namesakes(&self) -> usize {
        self.sharing.as_ref().map_or(0, Sharing::namesakes)
    }

    #[getter]
    fn prepared(&self) -> PyResult<u64> {
        Ok(self.inner.get()?.prepared())
    }

    #[getter]
    fn cursor(&self) -> PyResult<Option<(u64, u64)>> {
        Ok(self.inner.get()?.cursor())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let (session, supervisor) = (self.inner.get()?, self.supervisor.get()?);
        py.detach(|| {
            session.close();
            drop(supervisor.lock().map(|mut supervisor| supervisor.take()));
        });
        Ok(())
    }
}

fn to_tuple(py: Python<'_>, event: Event) -> PyResult<Py<PyAny>> {
    match event {
        Event::Batch(id, Received { pieces, indices, counts }) => {
            let indices: Vec<u8> = indices.into_iter().flat_map(u32::to_ne_bytes).collect();
            ("batch", id, to_pieces(pieces), indices, counts.hits, counts.misses, counts.skipped)
                .into_py_any(py)
        }
        Event::Failed(id, Failures { round, indices, cause }) => {
            let (samples, error): (Vec<_>, _) = match cause {
                Cause::Samples(failed) => {
                    (failed.into_iter().map(|(at, e)| (at, e.into_vec())).collect(), None)
                }
                Cause::Task(error) => (Vec::new(), Some(error.into_vec())),
                Cause::Deadly => (Vec::new(), None),
            };
            ("failed", id, round, indices, samples, error).into_py_any(py)
        }
        Event::Joined(w) => {
            ("joined", w.hub_id, w.window_bytes, w.company, w.workers).into_py_any(py)
        }
        Event::CutOff(why) => ("cut off", why.message).into_py_any(py),
        Event::WorkerDied(number) => ("died", number).into_py_any(py),
    }
}
