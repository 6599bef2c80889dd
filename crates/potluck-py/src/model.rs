//! The native half of `SharedModel`: its clients, and the host in the model's process.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use numpy::PyReadonlyArray1;
use potluck_core::batching::Options;
use potluck_core::retrier::Retrier;
use potluck_model::{CallId, Client, Failure, Host, KeepAlive, Model, Rows};
use potluck_shm::{Gathered, Piece};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes};

use crate::batching::BatchOptions;
use crate::errors::{OrRaise, to_python};
use crate::memory::Memory;
use crate::process_local::ProcessLocal;

/// Below this, one more copy is cheaper than NumPy's ways to lend and borrow memory.
const COPIED_BELOW: usize = 16 << 10;
/// How often a call tries a queue that is full.
const RETRY_DELAY: Duration = Duration::from_millis(1);

/// Nested arrays with a batch axis, as flat columns of bytes.
#[pyclass(frozen, get_all, module = "potluck._native")]
pub struct PackedRows {
    schema: Py<PyBytes>,
    count: u32,
    /// Each is `bytes` or a flat array of bytes on the way in, and a writable buffer on the way out.
    columns: Vec<Py<PyAny>>,
}

#[pymethods]
impl PackedRows {
    #[new]
    fn new(schema: Py<PyBytes>, count: u32, columns: Vec<Py<PyAny>>) -> Self {
        Self { schema, count, columns }
    }
}

type Packed<'a, 'py> = &'a Bound<'py, PackedRows>;

fn with_rows<T>(
    rows: Packed<'_, '_>,
    use_rows: impl FnOnce(Rows<'_>) -> PyResult<T>,
) -> PyResult<T> {
    let (py, PackedRows { schema, count, columns }) = (rows.py(), rows.get());
    let columns = columns.iter().map(|column| column.bind(py));
    let mut arrays: Vec<PyReadonlyArray1<'_, u8>> = Vec::new();
    for column in columns.clone().filter(|column| !column.is_instance_of::<PyBytes>()) {
        arrays.push(column.extract()?);
    }
    let mut arrays = arrays.iter();
    let slices = columns.filter_map(|column| match column.cast::<PyBytes>() {
        Ok(bytes) => Some(Ok(bytes.as_bytes())),
        Err(_) => arrays.next().map(PyReadonlyArray1::as_slice),
    });
    let columns = &slices.collect::<Result<Vec<_>, _>>()?;
    use_rows(Rows { schema: schema.as_bytes(py), count: *count, columns })
}

fn packed(py: Python<'_>, piece: Piece) -> PyResult<PackedRows> {
    let buffer = |Gathered { mut bytes, .. }| match bytes.len() {
        ..COPIED_BELOW => PyByteArray::new(py, bytes.bytes_mut()).into_py_any(py),
        _ => py.import("numpy")?.call_method1("asarray", (Memory::from(bytes),)).map(Bound::unbind),
    };
    let columns = piece.columns.into_iter().map(buffer).collect::<PyResult<_>>()?;
    Ok(PackedRows::new(PyBytes::new(py, &piece.schema).unbind(), piece.rows as u32, columns))
}

/// Rows, an exception, or the bytes that describe an exception of the model.
fn outcome(py: Python<'_>, outcome: Result<Piece, Failure>) -> PyResult<Py<PyAny>> {
    match outcome {
        Ok(piece) => packed(py, piece)?.into_py_any(py),
        Err(Failure::Potluck(error)) => to_python(error).into_value(py).into_py_any(py),
        Err(Failure::Raised(report)) => PyBytes::new(py, &report).into_py_any(py),
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct ModelSpec(Arc<Model>);

#[pymethods]
impl ModelSpec {
    #[new]
    fn new(
        name: String,
        fingerprint: Vec<u8>,
        recipe: PyBackedBytes,
        command: Vec<OsString>,
        options: BatchOptions,
        retry_time: u64,
        patience: u64,
    ) -> PyResult<Self> {
        let options = Options::from(options);
        options.check().or_raise()?;
        Ok(Self(Arc::new(Model {
            address: potluck_model::address(&name, &fingerprint),
            name,
            recipe: Box::new(recipe),
            command,
            options,
            retrier: Retrier { max_time: Duration::from_nanos(retry_time), delay: RETRY_DELAY },
            patience: Duration::from_nanos(patience),
        })))
    }

    /// The rows that an empty queue has room for.
    fn queue_size(&self) -> u64 {
        self.0.options.queue_size()
    }

    /// The status as JSON.
    fn status(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let status = py.detach(|| potluck_model::status(&self.0.address)).or_raise()?;
        Ok(status.and_then(|status| serde_json::to_string(&status).ok()))
    }

    fn has_namesake(&self) -> bool {
        !self.0.address.namesakes().is_empty()
    }

    /// Keeps the model loaded for as long as the result is held.
    fn keep_alive(&self) -> PyResult<ModelKeepAlive> {
        let held = KeepAlive::new(self.0.address.clone()).or_raise()?;
        Ok(ModelKeepAlive { _held: ProcessLocal::new(held) })
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct ModelKeepAlive {
    _held: ProcessLocal<KeepAlive>,
}

/// One thread uses it at a time.
#[pyclass(module = "potluck._native")]
pub struct ModelClient(ProcessLocal<Client>);

#[pymethods]
impl ModelClient {
    #[new]
    fn new(model: &ModelSpec, one_at_a_time: bool) -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(Client::new(model.0.clone(), one_at_a_time).or_raise()?)))
    }

    /// Waits for the outcome. If a signal handler raises, the client must be dropped.
    fn call(&mut self, py: Python<'_>, rows: Packed<'_, '_>, alone: bool) -> PyResult<Py<PyAny>> {
        let client = self.0.get_mut()?;
        let step = |client: &mut Client| {
            client.advance(true);
            client.take()
        };
        let mut finished = with_rows(rows, |rows| {
            py.detach(|| client.submit(rows, alone).map(|_| step(client))).or_raise()
        })?;
        loop {
            if let Some((_, finished)) = finished {
                return outcome(py, finished);
            }
            py.check_signals()?;
            finished = py.detach(|| step(client));
        }
    }

    fn submit(&mut self, py: Python<'_>, rows: Packed<'_, '_>, alone: bool) -> PyResult<CallId> {
        let client = self.0.get_mut()?;
        with_rows(rows, |rows| py.detach(|| client.submit(rows, alone)).or_raise())
    }

    /// Calls `finished(id, outcome)` for each call that has finished, without waiting for any.
    fn advance(&mut self, py: Python<'_>, finished: &Bound<'_, PyAny>) -> PyResult<()> {
        let client = self.0.get_mut()?;
        py.detach(|| client.advance(false));
        std::iter::from_fn(|| client.take())
            .try_for_each(|(id, done)| finished.call1((id, outcome(py, done)?)).map(drop))
    }

    /// Advance again when this descriptor is readable, or after `idle_seconds`.
    fn descriptor(&self) -> PyResult<Option<i32>> {
        Ok(self.0.get()?.descriptor().map(|fd| fd.as_raw_fd()))
    }

    fn idle_seconds(&self) -> PyResult<f64> {
        Ok(self.0.get()?.idle_time().as_secs_f64())
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct ModelHost(ProcessLocal<Host>);

#[pymethods]
impl ModelHost {
    #[new]
    fn new(arguments: Vec<OsString>) -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(Host::start(&arguments).or_raise()?)))
    }

    fn recipe(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        self.0.get().map(|host| py.detach(|| host.recipe()))
    }

    fn loaded(&self, report: Option<Vec<u8>>) -> PyResult<()> {
        self.0.get().map(|host| host.loaded(report.map(Failure::Raised).map_or(Ok(()), Err)))
    }

    fn next_batch(&self, py: Python<'_>) -> PyResult<Option<PackedRows>> {
        let host = self.0.get()?;
        py.detach(|| host.next_batch()).map(|batch| packed(py, batch)).transpose()
    }

    fn answer(&self, rows: Packed<'_, '_>) -> PyResult<()> {
        with_rows(rows, |rows| self.0.get().map(|host| host.finish(Ok(rows))))
    }

    fn fail(&self, report: Vec<u8>) -> PyResult<()> {
        self.0.get().map(|host| host.finish(Err(Failure::Raised(report))))
    }

    fn close(&self) -> PyResult<()> {
        self.0.get().map(Host::close)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ModelSpec>()?;
    module.add_class::<ModelKeepAlive>()?;
    module.add_class::<PackedRows>()?;
    module.add_class::<ModelClient>()?;
    module.add_class::<ModelHost>()?;
    Ok(())
}
