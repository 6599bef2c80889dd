//! Feeds across hosts, over Arrow Flight.
//!
//! The hub knows nothing of the network. On its host a *gateway* process listens on the
//! [`Endpoint`], and connects to the hub in the name of every remote trainer and worker. On each
//! other host a *relay* process acts as the hub for that host's trainers and workers. One Flight
//! stream joins the two, and carries each block at most once.
//!
//! ```text
//! trainers, workers ── relay ══ Flight ══ gateway ── hub ── trainers, workers
//! ```

mod dial;
mod endpoint;
mod gateway;
mod relay;
mod role;
mod route;
mod send_queue;
mod supervisor;
mod trust;
mod tunnel;
mod wire;

pub use dial::list_feeds;
pub use endpoint::Endpoint;
pub use route::{route, serve};
pub use supervisor::GatewaySupervisor;
pub use wire::Listing;
