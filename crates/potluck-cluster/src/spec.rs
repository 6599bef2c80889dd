use std::collections::BTreeMap;

use potluck_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::environment::json;
use crate::quoted;
use crate::rendezvous::parse_endpoint;

type Jobs = BTreeMap<String, Vec<String>>;

/// Job names, each with the `host:port` addresses of its tasks in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Jobs")]
pub struct ClusterSpec(Jobs);

impl TryFrom<Jobs> for ClusterSpec {
    type Error = Error;

    fn try_from(jobs: Jobs) -> Result<Self> {
        for (job, addresses) in &jobs {
            for address in addresses {
                if address.trim().is_empty() {
                    let job = quoted(job);
                    return Err(Error::invalid(format!("a task of the job {job} has no address")));
                }
                parse_endpoint(address, 0)?;
            }
        }
        Ok(Self(jobs))
    }
}

impl ClusterSpec {
    /// The jobs, in the order of their names.
    pub fn jobs(&self) -> &Jobs {
        &self.0
    }

    /// The address of a task.
    pub fn address(&self, job: &str, index: usize) -> Result<&str> {
        let address = self.0.get(job).and_then(|addresses| addresses.get(index));
        address.map(String::as_str).ok_or_else(|| {
            Error::invalid(format!("the cluster has no task {index} in a job {}", quoted(job)))
        })
    }

    /// Adds the tasks of `other`, each after those that its job has here.
    pub fn append(&mut self, other: Self) {
        for (job, addresses) in other.0 {
            self.0.entry(job).or_default().extend(addresses);
        }
    }
}

/// One process's place in a [`ClusterSpec`], as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// The name of its job.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// Its position among that job's tasks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
}

impl Task {
    /// This task, with what it leaves open taken from `other`.
    pub fn or(self, other: &Self) -> Self {
        Self { job: self.job.or_else(|| other.job.clone()), index: self.index.or(other.index) }
    }

    fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

/// What TensorFlow's `TF_CONFIG` variable holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TfConfig {
    /// All tasks.
    pub cluster: ClusterSpec,
    /// This process's task.
    #[serde(skip_serializing_if = "Task::is_unknown")]
    pub task: Task,
    /// The scheme of [`master`](Self::master), such as `grpc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpc_layer: Option<String>,
}

impl TfConfig {
    /// Reads the variable's JSON.
    pub fn from_json(text: &str) -> Result<Self> {
        json(text)
    }

    /// The variable's JSON, on one line.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// This configuration with the given parts of `task`, and the layer if given, put in.
    pub fn overridden(self, task: Task, rpc_layer: Option<String>) -> Self {
        Self { task: task.or(&self.task), rpc_layer: rpc_layer.or(self.rpc_layer), ..self }
    }

    /// The task's address. As in TensorFlow, it is empty for a task that is alone or unknown.
    pub fn master(&self) -> Result<String> {
        let is_alone = self.cluster.0.values().map(Vec::len).sum::<usize>() <= 1;
        let (Some(job), Some(index), false) = (&self.task.job, self.task.index, is_alone) else {
            return Ok(String::new());
        };
        let address = self.cluster.address(job, index)?;
        Ok(match self.rpc_layer.as_deref() {
            None | Some("") => address.into(),
            Some(layer) => format!("{layer}://{address}"),
        })
    }
}
