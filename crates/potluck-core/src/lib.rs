//! Potluck's scheduling logic, as pure state machines.
//!
//! Nothing here does I/O, starts a thread or reads a clock, so all of it can be
//! tested in virtual time.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod batching;
mod error;
pub mod outline;
pub mod planner;
pub mod retrier;
pub mod shared_window;
pub mod task_pool;
pub mod window;

pub use error::{Error, ErrorKind, Result};
