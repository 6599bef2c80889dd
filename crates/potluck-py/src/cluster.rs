//! The native half of `potluck.cluster`, and the limits of this process.

use std::collections::BTreeMap;
use std::path::PathBuf;

use potluck_cluster::{Cluster, Resolver, Source, Task, TfConfig, detect, limits};
use potluck_core::Error;
use pyo3::prelude::*;

use crate::errors::OrRaise;

type Jobs = BTreeMap<String, Vec<String>>;

#[pyclass(frozen, module = "potluck._native")]
struct ClusterCore(Cluster);

#[pymethods]
impl ClusterCore {
    #[new]
    fn new(source: &str, port: u16, resource_config: Option<PathBuf>) -> PyResult<Self> {
        let known = Source::ALL.into_iter().find(|known| known.name() == source);
        let source = known.ok_or_else(|| Error::invalid(format!("no source {source:?}")));
        Resolver { source: source.or_raise()?, port, resource_config }
            .resolve()
            .map(Self)
            .or_raise()
    }

    fn overridden(&self, job: Option<String>, index: Option<usize>, layer: Option<String>) -> Self {
        let mut cluster = self.0.clone();
        cluster.config = cluster.config.overridden(Task { job, index }, layer);
        Self(cluster)
    }

    fn union(&self, other: &Self) -> Self {
        Self(self.0.clone().union(other.0.clone()))
    }

    fn jobs(&self) -> Jobs {
        self.0.config.cluster.jobs().clone()
    }

    fn hosts(&self) -> Vec<&str> {
        self.0.hosts.iter().map(|host| host.name.as_str()).collect()
    }

    fn leader(&self) -> PyResult<&str> {
        self.0.leader().or_raise()
    }

    fn master(&self) -> PyResult<String> {
        self.0.config.master().or_raise()
    }

    /// This process's task type, its index, and the RPC layer.
    fn task(&self) -> (Option<&str>, Option<usize>, Option<&str>) {
        let TfConfig { task, rpc_layer, .. } = &self.0.config;
        (task.job.as_deref(), task.index, rpc_layer.as_deref())
    }
}

#[pyfunction]
fn detect_source() -> &'static str {
    detect().source.name()
}

#[pyfunction]
fn write_tf_config(
    jobs: Jobs,
    job: Option<String>,
    index: Option<usize>,
    rpc_layer: Option<String>,
) -> PyResult<String> {
    let cluster = jobs.try_into().or_raise()?;
    Ok(TfConfig { cluster, task: Task { job, index }, rpc_layer }.to_json())
}

#[pyfunction]
fn read_tf_config(text: &str) -> PyResult<Jobs> {
    Ok(TfConfig::from_json(text).or_raise()?.cluster.jobs().clone())
}

#[pyfunction]
fn check_jobs(jobs: Jobs) -> PyResult<Jobs> {
    Ok(potluck_cluster::ClusterSpec::try_from(jobs).or_raise()?.jobs().clone())
}

#[pyfunction]
fn cpus() -> usize {
    limits::cpus()
}

#[pyfunction]
fn why_isolated() -> Option<String> {
    potluck_link::Location::find().isolation
}

#[pyfunction]
fn memory_bytes() -> u64 {
    limits::memory_bytes()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("TASK_PORT", potluck_cluster::TASK_PORT)?;
    module.add_class::<ClusterCore>()?;
    module.add_function(wrap_pyfunction!(check_jobs, module)?)?;
    module.add_function(wrap_pyfunction!(cpus, module)?)?;
    module.add_function(wrap_pyfunction!(why_isolated, module)?)?;
    module.add_function(wrap_pyfunction!(memory_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(detect_source, module)?)?;
    module.add_function(wrap_pyfunction!(read_tf_config, module)?)?;
    module.add_function(wrap_pyfunction!(write_tf_config, module)?)
}
