//! The hub's peers: trainers, workers, and `potluck status`.

mod attachment;
mod courier;
mod diary;
mod session;
mod status;
mod worker;

pub use attachment::{Sharing, Venue};
pub use diary::Diary;
pub use session::{Event, Received, Session};
pub use status::{Report, survey};
pub use worker::{Wake, Worker, die_with};
