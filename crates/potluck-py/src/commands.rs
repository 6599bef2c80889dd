use std::ffi::OsString;

use potluck_core::Error;
use pyo3::prelude::*;

use crate::errors::OrRaise;

#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    let python: OsString = py.import("sys")?.getattr("executable")?.extract()?;
    Ok(py.detach(|| potluck_cli::run(arguments, &python, image_findings)))
}

fn image_findings() -> Vec<String> {
    Python::attach(|py| {
        let report = py.import("potluck._images.report");
        let findings = report.and_then(|report| report.call_method0("findings")?.extract());
        findings.unwrap_or_else(|error| vec![format!("Pillow cannot be used: {error}")])
    })
}

#[pyfunction]
pub fn serve_hub(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<()> {
    py.detach(|| potluck_flight::serve(&arguments)).or_raise()
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(Error::invalid).or_raise()
}
