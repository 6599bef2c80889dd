//! How Potluck's processes find, trust and talk to each other on one host.
//!
//! Servers listen at an [`Address`] in a private [`RuntimeDir`]. A [`Link`] carries framed
//! messages and descriptors between two processes of one user and one [`ProtocolVersion`]. A
//! server keeps its links in [`Peers`], and a client guards its server with a [`Watchdog`].

mod address;
pub mod chunks;
mod directory;
pub mod frame;
mod link;
mod location;
pub mod log;
mod peers;
mod process;
mod token;
mod wait;
mod wakeup;
mod watchdog;

pub use address::{Address, Connection, Listener};
pub use directory::{RuntimeDir, SocketClaim};
pub use frame::ProtocolVersion;
pub use link::{Link, socket_pair};
pub use location::Location;
pub use peers::{PeerId, Peers, out_of_turn};
pub use process::Process;
pub use token::Token;
pub use wait::wait_for;
pub use wakeup::Wakeup;
pub use watchdog::{Patience, Watchdog};
