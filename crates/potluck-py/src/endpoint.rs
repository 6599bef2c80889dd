//! An endpoint, for the loader and for `potluck lend`.

use std::ffi::OsString;

use potluck_flight::Listing;
use potluck_link::Token;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::process_local::ProcessLocal;

type Feed = (String, String, Vec<u8>, u64, Vec<(String, String)>);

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

    /// The name, order, fingerprint, window and parts of each feed that has a trainer.
    fn feeds(&self, py: Python<'_>) -> PyResult<Vec<Feed>> {
        let feeds = py.detach(|| potluck_flight::list_feeds(&self.0)).or_raise()?;
        let plain = |feed: Listing| {
            (feed.name, feed.order, feed.fingerprint, feed.window_bytes, feed.parts)
        };
        Ok(feeds.into_iter().map(plain).collect())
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
