//! The native half of `potluck.rendezvous`. Times are nanoseconds.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use potluck_cluster::rendezvous::{self, Machine, ThisMachine, Ticker};
use pyo3::prelude::*;

use crate::errors::OrRaise;

#[pyfunction]
fn parse_config(text: &str) -> PyResult<BTreeMap<String, String>> {
    rendezvous::parse_config(text).or_raise()
}

#[pyfunction]
fn parse_port(text: &str) -> Option<u32> {
    rendezvous::parse_port(text)
}

#[pyfunction]
fn parse_endpoint(text: &str, default_port: u16) -> PyResult<(String, u16)> {
    rendezvous::parse_endpoint(text, default_port).or_raise()
}

/// This machine, with a Python function in place of DNS.
struct WithLookup<'py> {
    lookup: Bound<'py, PyAny>,
    failure: RefCell<Option<PyErr>>,
}

impl Machine for WithLookup<'_> {
    fn hostname(&self) -> Option<String> {
        ThisMachine.hostname()
    }

    fn qualified_name(&self) -> Option<String> {
        None
    }

    fn addresses(&self) -> Vec<IpAddr> {
        ThisMachine.addresses()
    }

    fn lookup(&self, name: &str) -> Vec<IpAddr> {
        let found = self.lookup.call1((name,)).and_then(|found| found.extract());
        found.map_err(|failure| self.failure.replace(Some(failure))).unwrap_or_default()
    }
}

#[pyfunction]
fn is_this_host(py: Python<'_>, host: &str, lookup: Option<Bound<'_, PyAny>>) -> PyResult<bool> {
    let Some(lookup) = lookup else {
        return Ok(py.detach(|| rendezvous::is_this_host(host)));
    };
    let machine = WithLookup { lookup, failure: RefCell::default() };
    let answer = rendezvous::is_host_of(&machine, host);
    machine.failure.take().map_or(Ok(answer), Err)
}

#[pyfunction]
fn jitter(low: u64, high: u64) -> u128 {
    rendezvous::jitter(Duration::from_nanos(low), Duration::from_nanos(high)).as_nanos()
}

#[pyclass(frozen, module = "potluck._native")]
struct TickerCore(Ticker);

#[pymethods]
impl TickerCore {
    #[new]
    fn new(interval: u64) -> PyResult<Self> {
        Ticker::new(Duration::from_nanos(interval)).map(Self).or_raise()
    }

    fn wait(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.wait())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<TickerCore>()?;
    module.add_function(wrap_pyfunction!(is_this_host, module)?)?;
    module.add_function(wrap_pyfunction!(jitter, module)?)?;
    module.add_function(wrap_pyfunction!(parse_config, module)?)?;
    module.add_function(wrap_pyfunction!(parse_endpoint, module)?)?;
    module.add_function(wrap_pyfunction!(parse_port, module)?)
}
