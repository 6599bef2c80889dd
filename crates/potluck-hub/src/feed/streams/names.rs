//! Remembers the names of recent lanes, in order to say why a job's stream is like no other.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::protocol::{LaneName, StreamDifference};

const KEPT: usize = 4096;

/// Jobs may be in different epochs, so their present lanes alone would not do.
#[derive(Debug, Default)]
pub struct SeenNames(VecDeque<(u64, LaneName)>);

impl SeenNames {
    pub fn note(&mut self, job: u64, name: LaneName) {
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back((job, name));
    }

    /// For each job that has had no lane in common with another, how it differs from the closest.
    pub fn differences(&self) -> FxHashMap<u64, StreamDifference> {
        let mut differences = FxHashMap::default();
        for job in self.jobs_alike_in(|_| [0; 3]) {
            differences.insert(job, StreamDifference::Workers);
        }
        for job in self.jobs_alike_in(|name| [name.worker, 0, 0]) {
            differences.insert(job, StreamDifference::Seeds);
        }
        for job in self.jobs_alike_in(|name| [name.worker, name.seeds, 0]) {
            differences.insert(job, StreamDifference::Samples);
        }
        for job in self.jobs_alike_in(|name| [name.worker, name.seeds, name.start]) {
            differences.remove(&job);
        }
        differences
    }

    fn jobs_alike_in(&self, parts: fn(&LaneName) -> [u64; 3]) -> impl Iterator<Item = u64> {
        let mut groups = FxHashMap::<_, FxHashSet<_>>::default();
        for (job, name) in &self.0 {
            groups.entry(parts(name)).or_default().insert(*job);
        }
        groups.into_values().filter(|jobs| jobs.len() > 1).flatten()
    }
}
