use std::path::PathBuf;

use potluck_core::Result;

use crate::sources::{kubernetes, sagemaker, slurm, tf_config, torchrun};
use crate::{Cluster, Environment, Host, TASK_PORT, TRAIN_HOSTS};

/// Who describes the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The `SM_*` variables, or `resourceconfig.json`.
    SageMaker,
    /// The step's or the job's node list.
    Slurm,
    /// An Indexed Job, a JobSet or a PyTorchJob.
    Kubernetes,
    /// TensorFlow's `TF_CONFIG`.
    TfConfig,
    /// The variables that torchrun gives its workers.
    Torchrun,
    /// No scheduler is present, so the job has one host, `localhost`.
    Local,
}

impl Source {
    /// In the order in which [`detect`] tries them. Schedulers come before torchrun, so that the
    /// leader is the same inside it and outside.
    pub const ALL: [Self; 6] = [
        Self::SageMaker,
        Self::Slurm,
        Self::Kubernetes,
        Self::TfConfig,
        Self::Torchrun,
        Self::Local,
    ];

    /// The name that people know it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::SageMaker => "SageMaker",
            Self::Slurm => "Slurm",
            Self::Kubernetes => "Kubernetes",
            Self::TfConfig => "TF_CONFIG",
            Self::Torchrun => "torchrun",
            Self::Local => "local",
        }
    }

    fn is_in(self, environment: &Environment) -> bool {
        match self {
            Self::SageMaker => sagemaker::is_in(environment),
            Self::Slurm => slurm::is_in(environment),
            Self::Kubernetes => kubernetes::is_in(environment),
            Self::TfConfig => tf_config::is_in(environment),
            Self::Torchrun => torchrun::is_in(environment),
            Self::Local => true,
        }
    }
}

/// Reads one source, anew at each use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolver {
    /// What it reads.
    pub source: Source,
    /// The port of each host's first task. `TF_CONFIG` has ports of its own.
    pub port: u16,
    /// SageMaker's `resourceconfig.json`, if it is not under `SAGEMAKER_BASE_DIR` or `/opt/ml`.
    pub resource_config: Option<PathBuf>,
}

/// The resolver for whatever started this process.
pub fn detect() -> Resolver {
    Resolver::detect_in(&Environment::current())
}

impl Resolver {
    /// A resolver with the default port and paths.
    pub fn new(source: Source) -> Self {
        Self { source, port: TASK_PORT, resource_config: None }
    }

    /// The resolver for the first of [`Source::ALL`] whose variables are in `environment`.
    pub fn detect_in(environment: &Environment) -> Self {
        let source = Source::ALL.into_iter().find(|source| source.is_in(environment));
        Self::new(source.unwrap_or(Source::Local))
    }

    /// The host on which the job's hosts meet. They all get the same answer.
    pub fn leader(&self) -> Result<String> {
        self.resolve()?.leader().map(Into::into)
    }

    /// The cluster that this process is in.
    pub fn resolve(&self) -> Result<Cluster> {
        self.resolve_in(&Environment::current())
    }

    /// The cluster that `environment` describes.
    pub fn resolve_in(&self, environment: &Environment) -> Result<Cluster> {
        let port = self.port;
        let mut cluster = match self.source {
            Source::SageMaker => {
                sagemaker::read(environment, port, self.resource_config.as_deref())
            }
            Source::Slurm => slurm::read(environment, port),
            Source::Kubernetes => kubernetes::read(environment, port),
            Source::TfConfig => tf_config::read(environment),
            Source::Torchrun => torchrun::read(environment, port),
            Source::Local => {
                Cluster::of_hosts(&[], vec![Host::new("localhost", None)?], Some(0), port)
            }
        }?;
        if environment.parse(TRAIN_HOSTS, |choice| cluster.train_on(choice))?.is_some() {
            cluster.read_from.push(TRAIN_HOSTS.into());
        }
        Ok(cluster)
    }
}
