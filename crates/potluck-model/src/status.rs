//! What a running model says about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Counts run from the start of the model's process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub pid: u32,
    pub loaded: bool,
    /// Connections that can call: one for each thread or event loop that has been calling.
    pub callers: usize,
    pub queued_calls: usize,
    pub queued_rows: u64,
    /// Calls that got their rows.
    pub calls: u64,
    pub failed_calls: u64,
    /// Attempts that met a full queue.
    pub retries: u64,
    /// Batches that the model answered, and the real rows and the padding in them.
    pub batches: u64,
    pub rows: u64,
    pub padding_rows: u64,
    /// How many batches had each number of real rows.
    pub batch_sizes: BTreeMap<u32, u64>,
    /// From entering the queue to the answer, over recent calls.
    pub p50_seconds: f64,
    pub p99_seconds: f64,
}
