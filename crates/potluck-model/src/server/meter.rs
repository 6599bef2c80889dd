//! The counts and latencies behind a [`Status`].

use std::collections::VecDeque;
use std::time::Duration;

use crate::Status;

const RECENT_CALLS: usize = 4096;

#[derive(Debug, Default)]
pub struct Meter {
    totals: Status,
    latencies: VecDeque<Duration>,
}

impl Meter {
    pub fn batch(&mut self, rows: u32, padded: u32) {
        self.totals.batches += 1;
        self.totals.rows += u64::from(rows);
        self.totals.padding_rows += u64::from(padded - rows);
        *self.totals.batch_sizes.entry(rows).or_default() += 1;
    }

    pub fn answered(&mut self, latency: Duration) {
        self.totals.calls += 1;
        if self.latencies.len() == RECENT_CALLS {
            self.latencies.pop_front();
        }
        self.latencies.push_back(latency);
    }

    pub fn failed(&mut self) {
        self.totals.failed_calls += 1;
    }

    pub fn queue_was_full(&mut self) {
        self.totals.retries += 1;
    }

    pub fn read(&self) -> Status {
        let mut sorted = Vec::from(self.latencies.clone());
        sorted.sort_unstable();
        let at =
            |percent| sorted.get(sorted.len() * percent / 100).map_or(0.0, Duration::as_secs_f64);
        Status { p50_seconds: at(50), p99_seconds: at(99), ..self.totals.clone() }
    }
}
