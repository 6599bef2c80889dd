//! How Potluck's processes find, trust and talk to each other on one host.
//!
//! Servers listen in a private [`RuntimeDir`]. A [`Link`] carries framed messages and
//! descriptors between two processes of one user and one [`ProtocolVersion`].

mod directory;
pub mod frame;
mod link;
mod process;
mod token;
mod wakeup;

pub use directory::{Address, Connection, RuntimeDir, SocketClaim};
pub use frame::ProtocolVersion;
pub use link::{Link, accept, socket_pair, wait_for};
pub use process::Process;
pub use token::Token;
pub use wakeup::Wakeup;
