//! Everything that a hub decides, as a state machine that is given messages and the time.
//!
//! Its server calls [`Feed::handle`] for each message and [`Feed::tick`] as time passes. After each
//! round of those it calls [`Feed::step`], and sends what [`Feed::outgoing`] returns.

mod admission;
mod audit;
mod batch;
mod block;
mod costs;
mod counters;
mod files;
mod lag;
mod members;
mod messages;
mod pass_seeds;
mod peer;
mod queues;
mod reader;
mod replacement;
mod schedule;
mod stalls;
mod state;
mod status;
mod store;
mod stream_election;
mod stream_lane;
mod stream_names;
mod stream_patience;
mod stream_placing;
mod stream_progress;
mod stream_rows;
mod trainer;
mod workers;

pub use peer::{Outgoing, PeerId, WorkerInspector};
pub use state::Feed;
