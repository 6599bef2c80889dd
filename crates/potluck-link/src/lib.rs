//! How Potluck's processes find, trust and talk to each other on one host.
//!
//! Servers listen in a private [`RuntimeDir`]. A [`Link`] carries framed messages and
//! descriptors between two processes of one user and one [`Dialect`].

mod bell;
mod directory;
pub mod frame;
mod link;
mod process;
mod token;

pub use bell::Bell;
pub use directory::{Address, Connection, RuntimeDir, Seat};
pub use frame::Dialect;
pub use link::{Link, accept, socket_pair, wait_for};
pub use process::Process;
pub use token::Token;
