//! Lets jobs share finite streams.
//!
//! A stream has no row that another worker could make, but a whole lane repeats. So each trainer's
//! worker keeps its own stream, and reads it only when it must. Of the lanes with one name, the one
//! whose stream is furthest *supplies*: it reads each batch and leaves the rows in the window. The
//! others take those rows, and their own streams stay behind. When no supplier will do, a worker
//! *catches up*: it brings its own stream to where its trainer is.
//!
//! A worker's stream only does what it would do under torch, so taking over needs no agreement,
//! and two suppliers of one lane only waste time.

mod election;
mod lane;
mod names;
mod patience;
mod progress;
mod rows;

pub use lane::{StreamLanes, Worked};
pub use names::SeenNames;
pub use rows::{Placing, StreamRows};
