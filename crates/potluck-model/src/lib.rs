//! One frozen model per host, called by any process, with dynamic batching.
//!
//! The model's process runs a [`Host`], which hands it batches. A caller holds a
//! [`Client`], which starts that process if there is none. Rows cross in shared memory:
//! each side writes into an arena of its own and the other only reads it. Inputs thus
//! outlive the model's process, and a client simply asks its successor again.

mod client;
mod protocol;
mod rows;
mod server;
mod status;

pub use client::{Client, KeepAlive, Model, address, status, statuses};
pub use protocol::{CallId, Failure};
pub use rows::Rows;
pub use server::Host;
pub use status::Status;
