//! What samples have cost lately, and the sizes and deadlines that follow from it.

use std::time::Duration;

use crate::protocol::TaskTime;

/// A block should take about this long: messages then cost little, and nobody waits long.
const BLOCK_SECONDS: f64 = 0.02;
const BLOCK_BYTES: u64 = 8 << 20;
/// The size of a block while nothing is known of the samples.
const FIRST_BLOCK_ROWS: usize = 4;
/// A worker has one task to do and one queued, so that it never idles for a round trip.
pub const SHORTEST_LINE: usize = 2;
/// A worker gets tiny tasks for this many seconds at once, so that one wake-up serves many.
const LINE_SECONDS: f64 = 0.004;
const LONGEST_LINE: usize = 32;

/// Moving averages, per sample unless noted.
#[derive(Clone, Copy, Debug)]
struct Cost {
    cpu: f64,
    blocked: f64,
    bytes: f64,
    /// The time of a whole task.
    task_seconds: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Costs {
    cost: Option<Cost>,
    /// The longest recent task. It fades, so that one outlier is forgotten.
    slowest: Duration,
}

impl Costs {
    pub fn observe(&mut self, samples: u32, bytes: u64, effort: TaskTime, took: Duration) {
        self.slowest = took.max(self.slowest.mul_f32(0.9));
        if samples == 0 || !(effort.cpu + effort.blocked).is_finite() {
            return;
        }
        let each = |total: f64| total.max(0.0) / f64::from(samples);
        let new = Cost {
            cpu: each(effort.cpu.into()),
            blocked: each(effort.blocked.into()),
            bytes: each(bytes as f64),
            task_seconds: (effort.cpu + effort.blocked).max(0.0).into(),
        };
        let blend = |old: f64, new: f64| old + (new - old) / 8.0;
        self.cost = Some(self.cost.map_or(new, |old| Cost {
            cpu: blend(old.cpu, new.cpu),
            blocked: blend(old.blocked, new.blocked),
            bytes: blend(old.bytes, new.bytes),
            task_seconds: blend(old.task_seconds, new.task_seconds),
        }));
    }

    pub fn bytes(&self, rows: u32) -> u64 {
        self.cost.map_or(0, |cost| (cost.bytes * f64::from(rows)) as u64)
    }

    /// How many rows take up `bytes`.
    pub fn rows_in(&self, bytes: u64) -> usize {
        self.cost.map_or(usize::MAX, |cost| (bytes as f64 / cost.bytes.max(1.0)) as usize)
    }

    /// How many rows to plan at once, for a trainer that takes `batch_rows` at once.
    pub fn block_rows(&self, batch_rows: usize, window_bytes: u64) -> usize {
        let Some(cost) = self.cost else { return FIRST_BLOCK_ROWS };
        let in_time = (BLOCK_SECONDS / (cost.cpu + cost.blocked)) as usize;
        // A feed without a window shares nothing, and has no need to keep blocks small for it.
        let share = if window_bytes == 0 { u64::MAX } else { window_bytes / 8 };
        let in_space = self.rows_in(BLOCK_BYTES.min(share));
        in_time.min(in_space).clamp(1, batch_rows.max(32))
    }

    /// How many tasks a worker may have at once.
    pub fn line(&self) -> usize {
        let fitting = self.cost.map_or(0, |cost| (LINE_SECONDS / cost.task_seconds) as usize);
        fitting.clamp(SHORTEST_LINE, LONGEST_LINE)
    }

    /// How many workers it takes to keep one CPU busy. More would only take turns.
    pub fn workers_per_cpu(&self) -> Option<f64> {
        self.cost.filter(|cost| cost.cpu > 0.0).map(|cost| (cost.cpu + cost.blocked) / cost.cpu)
    }

    /// How many workers to wake on a host that has `cpus`.
    pub fn useful_workers(&self, cpus: usize) -> usize {
        self.workers_per_cpu()
            .map_or(usize::MAX, |each| ((each * cpus as f64).ceil() as usize).max(1))
    }

    /// How long the slowest recent task took, once one has finished.
    pub fn slowest(&self) -> Option<Duration> {
        (self.cost.is_some() || !self.slowest.is_zero()).then_some(self.slowest)
    }
}
