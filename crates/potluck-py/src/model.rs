//! The native half of `SharedModel`: its clients, and the host in the model's process.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use numpy::PyReadonlyArray1;
use potluck_link::RuntimeDir;
use potluck_model::{CallId, Client, Failure, Host, Lease, Model, Rows};
use potluck_shm::{Gathered, Piece};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes};

use crate::batching::{BatchOptions, RetrierCore};
use crate::errors::{OrRaise, to_python};
use crate::memory::Memory;
use crate::process_local::ProcessLocal;

/// Below this, one more copy is cheaper than NumPy's ways to lend and borrow memory.
const COPIED_BELOW: usize = 16 << 10;

/// A schema, a number of rows, and each column as `bytes` or a flat array of them.
type Packed<'py> = (PyBackedBytes, u32, Vec<Bound<'py, PyAny>>);

fn with_rows<T>(
    (schema, count, columns): Packed<'_>,
    use_rows: impl FnOnce(Rows<'_>) -> PyResult<T>,
) -> PyResult<T> {
    let mut arrays: Vec<PyReadonlyArray1<'_, u8>> = Vec::new();
    for column in columns.iter().filter(|column| !column.is_instance_of::<PyBytes>()) {
        arrays.push(column.extract()?);
    }
    let mut arrays = arrays.iter();
    let slices = columns.iter().filter_map(|column| match column.cast::<PyBytes>() {
        Ok(bytes) => Some(Ok(bytes.as_bytes())),
        Err(_) => arrays.next().map(PyReadonlyArray1::as_slice),
    });
    use_rows(Rows { schema: &schema, count, columns: &slices.collect::<Result<Vec<_>, _>>()? })
}

/// `(schema, rows, columns)`, where each column is a writable buffer.
fn packed(py: Python<'_>, piece: Piece) -> PyResult<Py<PyAny>> {
    let buffer = |Gathered { mut bytes, .. }| match bytes.len() {
        ..COPIED_BELOW => Ok(PyByteArray::new(py, bytes.bytes_mut()).into_any()),
        _ => py.import("numpy")?.call_method1("asarray", (Memory::from(bytes),)),
    };
    let columns = piece.columns.into_iter().map(buffer).collect::<PyResult<Vec<_>>>()?;
    (PyBytes::new(py, &piece.schema), piece.rows, columns).into_py_any(py)
}

/// Rows, an exception, or the bytes that describe an exception of the model.
fn outcome(py: Python<'_>, outcome: Result<Piece, Failure>) -> PyResult<Py<PyAny>> {
    match outcome {
        Ok(piece) => packed(py, piece),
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
        options: &BatchOptions,
        retrier: &RetrierCore,
        patience: u64,
    ) -> Self {
        Self(Arc::new(Model {
            name,
            fingerprint,
            recipe: Box::new(recipe),
            command,
            directory: RuntimeDir::default_path(),
            options: options.0.clone(),
            retrier: retrier.0,
            patience: Duration::from_nanos(patience),
        }))
    }

    /// The status as JSON.
    fn status(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let status = py.detach(|| self.0.status()).or_raise()?;
        Ok(status.and_then(|status| serde_json::to_string(&status).ok()))
    }

    fn has_namesake(&self) -> bool {
        self.0.has_namesake()
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct ModelLease {
    _lease: ProcessLocal<Lease>,
}

#[pymethods]
impl ModelLease {
    #[new]
    fn new(model: &ModelSpec) -> PyResult<Self> {
        Ok(Self { _lease: ProcessLocal::new(Lease::new(&model.0).or_raise()?) })
    }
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
    fn call(&mut self, py: Python<'_>, rows: Packed<'_>, alone: bool) -> PyResult<Py<PyAny>> {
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

    fn submit(&mut self, py: Python<'_>, rows: Packed<'_>, alone: bool) -> PyResult<CallId> {
        let client = self.0.get_mut()?;
        with_rows(rows, |rows| py.detach(|| client.submit(rows, alone)).or_raise())
    }

    /// Returns the calls that have finished, without waiting for any.
    fn advance(&mut self, py: Python<'_>) -> PyResult<Vec<(CallId, Py<PyAny>)>> {
        let client = self.0.get_mut()?;
        py.detach(|| client.advance(false));
        std::iter::from_fn(|| client.take())
            .map(|(id, done)| Ok((id, outcome(py, done)?)))
            .collect()
    }

    /// Advance again when this descriptor is readable, or after these seconds.
    fn interest(&mut self) -> PyResult<(Option<i32>, f64)> {
        let client = self.0.get_mut()?;
        Ok((client.descriptor().map(|fd| fd.as_raw_fd()), client.idle_time().as_secs_f64()))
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

    fn next_batch(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let host = self.0.get()?;
        py.detach(|| host.next_batch()).map(|batch| packed(py, batch)).transpose()
    }

    fn answer(&self, rows: Packed<'_>) -> PyResult<()> {
        with_rows(rows, |rows| self.0.get().map(|host| host.answer(rows)))
    }

    fn fail(&self, report: Vec<u8>) -> PyResult<()> {
        self.0.get().map(|host| host.fail(Failure::Raised(report)))
    }

    fn close(&self) -> PyResult<()> {
        self.0.get().map(Host::close)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ModelSpec>()?;
    module.add_class::<ModelLease>()?;
    module.add_class::<ModelClient>()?;
    module.add_class::<ModelHost>()?;
    Ok(())
}
