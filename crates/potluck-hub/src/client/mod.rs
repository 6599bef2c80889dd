//! The hub's peers: trainers, workers, and `potluck status`.

mod attachment;
mod loop_stats;
mod losses;
pub mod neighbours;
mod receiver;
mod reconnect;
mod session;
mod sharing_state;
mod state;
mod status;
mod worker;

pub use attachment::{BEAT, HUB_PATIENCE, HubAddress, Sharing};
pub use loop_stats::LoopStats;
pub use session::Session;
pub use sharing_state::{Action, Change, Group, SharingState};
pub use state::{Event, Received};
pub use status::{statuses, unshared_statuses};
pub use worker::{Wake, Worker, die_with};
