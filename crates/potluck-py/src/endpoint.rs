//! An endpoint, for the loader and for `potluck lend`.

use std::ffi::OsString;

use potluck_flight::Listing;
use potluck_link::Token;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::messages::{Object, named};
use crate::process_local::ProcessLocal;

#[pyclass(frozen, module = "potluck._native")]
pub struct Endpoint(pub potluck_flight::Endpoint);

#[pyclass(frozen, module = "potluck._native")]
pub struct GatewaySupervisor {
    _held: ProcessLocal<potluck_flight::GatewaySupervisor>,
}

#[pymethods]
impl Endpoint {
    /// Also makes sure that there is a token.
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        let endpoint = potluck_flight::Endpoint::parse(text).or_raise()?;
        Token::from_env().map(|_| Self(endpoint)).or_raise()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    #[getter]
    fn allow_pickle(&self) -> bool {
        self.0.allow_pickle
    }

    /// The feeds that have a trainer.
    fn feeds<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        let feeds = py.detach(|| potluck_flight::list_feeds(&self.0)).or_raise()?;
        let convert = |Listing { name, order, fingerprint, window_bytes, parts, .. }| {
            named(py, "Listing", (name, order, fingerprint, window_bytes, parts))
        };
        feeds.into_iter().map(convert).collect()
    }

    /// On the endpoint's host, serves it for as long as the result is held.
    fn keep(
        &self,
        py: Python<'_>,
        hub_command: Vec<OsString>,
    ) -> PyResult<Option<GatewaySupervisor>> {
        let supervisor =
            py.detach(|| potluck_flight::GatewaySupervisor::if_host(&self.0, &hub_command, None));
        Ok(supervisor
            .or_raise()?
            .map(|supervisor| GatewaySupervisor { _held: ProcessLocal::new(supervisor) }))
    }
}
