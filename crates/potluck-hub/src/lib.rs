//! The hub of a feed, its protocol and its clients.
//!
//! [`Feed`] and [`OpenRequests`] are the two ends of the protocol as pure state machines.
//! [`server`] and [`client`] give them sockets, memory and the time.

pub mod client;
mod feed;
mod open_requests;
pub mod protocol;
pub mod seeds;
pub mod server;

pub use feed::{Feed, Outgoing, PeerId, WorkerInspector};
pub use open_requests::OpenRequests;
