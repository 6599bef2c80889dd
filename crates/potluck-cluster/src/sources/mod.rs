//! One module for each source: `is_in` says whether it is present, and `read` reads it.

pub mod kubernetes;
pub mod sagemaker;
pub mod slurm;
pub mod tf_config;
pub mod torchrun;
