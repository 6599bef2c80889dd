//! A trainer's session.

use std::ffi::OsString;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use numpy::PyReadonlyArray1;
use potluck_core::Error;
use potluck_flight::GatewaySupervisor;
use potluck_hub::client::{self, Event, HubAddress, Received, Sharing};
use potluck_hub::protocol::{
    BatchId, Collation, Failures, Lane, Loan, Mismatch, PassSeed, PassSettings, PendingTask,
    Profile, Request, RequestKind, RowCounts, StreamBatch,
};
use potluck_hub::seeds;
use potluck_link::RuntimeDir;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::descriptor::duplicate;
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, to_python};
use crate::loop_stats::LoopStats;
use crate::messages::{
    Object, PyOrigin, from_cause, from_keys, from_origin, from_pieces, named, to_keys,
};
use crate::process_local::ProcessLocal;

#[pyclass(frozen, module = "potluck._native")]
pub struct Session {
    inner: ProcessLocal<client::Session>,
    sharing: Option<Sharing>,
    supervisor: ProcessLocal<Mutex<Option<GatewaySupervisor>>>,
}

/// `Sharing` in `messages.py`.
#[derive(FromPyObject)]
struct PySharing {
    name: String,
    order: String,
    fingerprint: Vec<u8>,
    window_bytes: u64,
    parts: Vec<(String, String)>,
    samples: Option<u64>,
    endpoint: Option<Py<Endpoint>>,
    lends_only: bool,
    job: u64,
}

/// `PassSettings` in `messages.py`.
#[derive(FromPyObject)]
struct PyPassSettings {
    needs: Vec<Vec<u8>>,
    collation: String,
    own_order: bool,
    wants_origins: bool,
    checks_files: bool,
}

/// `Lane` in `messages.py`.
#[derive(FromPyObject)]
struct PyLane<'py>(u32, Bound<'py, PyBytes>);

impl From<PyLane<'_>> for Lane {
    fn from(PyLane(worker, start): PyLane<'_>) -> Self {
        Self { worker, start: start.as_bytes().to_vec().into() }
    }
}

/// `Profile` in `messages.py`.
#[derive(FromPyObject)]
struct PyProfile<'py> {
    samples: u32,
    map: Option<PyReadonlyArray1<'py, u32>>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    seeds_together: bool,
    is_audited: bool,
    is_shuffled: bool,
    reads_finite_stream: bool,
    rank: u32,
    repeats: bool,
    may_reorder: bool,
    cannot_share: bool,
    audit_keys: Vec<i64>,
    audit_limit: Option<u64>,
    agreement: Option<u64>,
    timeout: f64,
    window_limit: Option<u64>,
    lets_window_grow: bool,
}

impl From<PyProfile<'_>> for Profile {
    fn from(given: PyProfile<'_>) -> Self {
        Self {
            samples: given.samples,
            map: given.map.map(|map| map.as_array().to_vec()),
            weights: given.weights.map(|weights| weights.as_array().to_vec()),
            seeds_together: given.seeds_together,
            is_audited: given.is_audited,
            is_shuffled: given.is_shuffled,
            reads_finite_stream: given.reads_finite_stream,
            rank: given.rank,
            repeats: given.repeats,
            may_reorder: given.may_reorder,
            cannot_share: given.cannot_share,
            audit_keys: given.audit_keys,
            audit_limit: given.audit_limit,
            agreement: given.agreement,
            timeout: Duration::try_from_secs_f64(given.timeout).ok().filter(|t| !t.is_zero()),
            window_limit: given.window_limit,
            lets_window_grow: given.lets_window_grow,
        }
    }
}

fn address_of(
    feed: Option<PySharing>,
    profile: Profile,
    hub_command: Vec<OsString>,
) -> Result<(HubAddress, Option<GatewaySupervisor>), Error> {
    let Some(feed) = feed else {
        return Ok((HubAddress::Private { window_bytes: 0, profile }, None));
    };
    let sharing = Sharing {
        name: feed.name,
        order: feed.order,
        fingerprint: feed.fingerprint,
        parts: feed.parts,
        window_bytes: feed.window_bytes,
        lends_only: feed.lends_only,
        job: feed.job,
        profile,
        directory: RuntimeDir::default_path(),
        hub_command,
    };
    match feed.endpoint {
        Some(endpoint) => potluck_flight::route(&endpoint.get().0, sharing, feed.samples),
        None => Ok((HubAddress::Shared(sharing), None)),
    }
}

impl Session {
    fn request(&self, kind: RequestKind, collate_seed: u64) -> PyResult<BatchId> {
        self.request_in(None, kind, collate_seed)
    }

    fn request_in(
        &self,
        lane: Option<PyLane>,
        kind: RequestKind,
        collate_seed: u64,
    ) -> PyResult<BatchId> {
        let lane = lane.map(Lane::from);
        self.inner.get()?.request(Request { kind, collate_seed, lane }).or_raise()
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        feed: Option<PySharing>,
        profile: PyProfile<'_>,
        hub_command: Vec<OsString>,
        cursor: Option<(u64, u64)>,
    ) -> PyResult<Self> {
        let profile = profile.into();
        let (address, supervisor) =
            py.detach(|| address_of(feed, profile, hub_command)).or_raise()?;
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

    fn begin(&self, settings: PyPassSettings) -> PyResult<()> {
        let PyPassSettings { needs, collation, own_order, wants_origins, checks_files } = settings;
        let collation = match collation.as_str() {
            "rows" => Collation::Rows,
            "separate" => Collation::Separate,
            "fused" => Collation::Fused,
            other => return Err(to_python(Error::invalid(format!("no collation {other:?}")))),
        };
        let needs = needs.into_iter().map(Into::into).collect();
        let pass = PassSettings { needs, collation, own_order, wants_origins, checks_files };
        self.inner.get()?.begin(pass).or_raise()
    }

    fn rest(&self) -> PyResult<()> {
        self.inner.get()?.rest().or_raise()
    }

    fn flush(&self) -> PyResult<()> {
        self.inner.get().map(client::Session::flush)
    }

    fn propose_seed(&self, pass_and_rank: u64, generators: u64, seed: u64) -> PyResult<()> {
        self.inner.get()?.propose_seed(PassSeed { pass_and_rank, generators, seed }).or_raise()
    }

    fn request_any(&self, rows: u32, collate_seed: u64) -> PyResult<BatchId> {
        self.request(RequestKind::Any(rows), collate_seed)
    }

    fn request_latest(&self, rows: u32, collate_seed: u64) -> PyResult<BatchId> {
        self.request(RequestKind::Latest(rows), collate_seed)
    }

    fn request_stream(&self, lane: PyLane<'_>, rows: u32, iteration: u64) -> PyResult<BatchId> {
        self.request_in(Some(lane), RequestKind::Stream { rows, iteration }, 0)
    }

    fn request_shared_stream(
        &self,
        lane: PyLane<'_>,
        iteration: u64,
        first: u64,
        rows: u32,
    ) -> PyResult<BatchId> {
        let kind = RequestKind::SharedStream(StreamBatch { iteration, first, rows });
        self.request_in(Some(lane), kind, 0)
    }

    fn request_fixed(
        &self,
        keys: Vec<Object<'_>>,
        pickle: Object<'_>,
        seeding: (u64, u64, bool, bool),
        collate_seed: u64,
        lane: Option<PyLane<'_>>,
    ) -> PyResult<BatchId> {
        let (seed, position, seeds_together, takes_any_batch) = seeding;
        let items = seeds::items(to_keys(&keys, &pickle)?, seed, position, seeds_together);
        let kind = if takes_any_batch {
            let names = seeds::names(seed, position).take(items.len()).collect();
            RequestKind::Named { items, names }
        } else {
            RequestKind::Fixed(items)
        };
        self.request_in(lane, kind, collate_seed)
    }

    fn request_recorded(
        &self,
        origins: Vec<PyOrigin<'_>>,
        pickle: Object<'_>,
        collate_seed: u64,
    ) -> PyResult<BatchId> {
        let origins: PyResult<_> = origins.into_iter().map(|o| o.convert(&pickle)).collect();
        self.request(RequestKind::Recorded(origins?), collate_seed)
    }

    fn substitute(
        &self,
        batch: BatchId,
        positions: Vec<u32>,
        substitutes: PyOrigin<'_>,
        pickle: Object<'_>,
    ) -> PyResult<()> {
        let substitutes = positions.into_iter().zip(substitutes.convert(&pickle)?.items);
        self.inner.get()?.substitute(batch, substitutes.collect()).or_raise()
    }

    fn give_up(&self, batch: BatchId, indices: Vec<u32>) -> PyResult<bool> {
        self.inner.get()?.give_up(batch, &indices).or_raise()
    }

    /// The next event. `None` means that the time ran out or a signal came.
    fn next<'py>(
        &self,
        py: Python<'py>,
        batch: Option<BatchId>,
        in_order: bool,
        timeout: f64,
    ) -> PyResult<Option<Object<'py>>> {
        let session = self.inner.get()?;
        let mut event = session.poll(batch, in_order).or_raise()?;
        if event.is_none() {
            let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
            py.detach(|| session.wait(timeout)).or_raise()?;
            // An event taken now would be lost if a signal handler raised on the way out.
            py.check_signals()?;
            event = session.poll(batch, in_order).or_raise()?;
        }
        event.map(|event| from_event(py, event)).transpose()
    }

    fn refresh<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let session = self.inner.get()?;
        let task = py.detach(|| session.refresh()).unwrap_or_default();
        from_task(py, task)
    }

    #[getter]
    fn has_had_company(&self) -> PyResult<bool> {
        Ok(self.inner.get()?.has_had_company())
    }

    fn why_alone(&self, py: Python<'_>, ranks: usize) -> Option<String> {
        py.detach(|| self.sharing.as_ref()?.why_alone(ranks))
    }

    fn why_stream_has_no_hits(&self, py: Python<'_>, expects_hits: bool) -> Option<String> {
        py.detach(|| self.sharing.as_ref()?.why_stream_has_no_hits(expects_hits))
    }

    fn why_loaders_have_no_hits(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.sharing.as_ref()?.why_loaders_have_no_hits())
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

fn from_task(py: Python<'_>, task: PendingTask) -> PyResult<Object<'_>> {
    let PendingTask { worker_pid, own_worker, seconds, keys, since_detour } = task;
    named(py, "PendingTask", (worker_pid, own_worker, seconds, from_keys(py, &keys)?, since_detour))
}

fn from_event(py: Python<'_>, event: Event) -> PyResult<Object<'_>> {
    match event {
        Event::Batch(id, received) => {
            let Received { pieces, indices, origins, counts, lane_state, stream_state } = received;
            let indices: Vec<u8> = indices.into_iter().flat_map(u32::to_ne_bytes).collect();
            let origins: PyResult<Vec<_>> =
                origins.into_iter().map(|origin| from_origin(py, origin)).collect();
            let (pieces, origins) = (from_pieces(py, pieces)?, origins?);
            let RowCounts { hits, misses, skipped, foreign } = counts;
            let (lane, stream) = (&lane_state[..], &stream_state[..]);
            named(
                py,
                "Received",
                (id, pieces, indices, origins, hits, misses, skipped, foreign, lane, stream),
            )
        }
        Event::Failed(id, Failures { round, indices, cause, lane_state }) => {
            named(py, "Failed", (id, round, indices, from_cause(py, cause)?, &lane_state[..]))
        }
        Event::Mismatch(Mismatch { cause, must_leave, was_admitted }) => {
            named(py, "Mismatch", (from_cause(py, cause)?, must_leave, was_admitted))
        }
        Event::Outdated(change) => named(py, "FileChanged", (change,)),
        Event::Stuck(task) => from_task(py, task),
        Event::Joined(hub) => named(py, "Joined", (hub.window_bytes, hub.trainers, hub.workers)),
        Event::HubReplaced => named(py, "HubReplaced", ()),
        Event::CutOff(why) => named(py, "CutOff", (why.message,)),
        Event::Seed(seed) => named(py, "SeedAgreed", (seed,)),
        Event::Agreed(agreement) => named(py, "Agreed", (agreement,)),
        Event::WorkerDied(number) => named(py, "WorkerDied", (number,)),
    }
}
