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

#[cfg(test)]
mod tests {
    use super::StreamDifference::{Samples, Seeds, Workers};
    use super::*;

    fn differences(
        lanes: impl IntoIterator<Item = (u64, [u64; 3])>,
    ) -> Vec<(u64, StreamDifference)> {
        let mut seen = SeenNames::default();
        for (job, [worker, seeds, start]) in lanes {
            seen.note(job, LaneName { worker, seeds, start });
        }
        let mut found: Vec<_> = seen.differences().into_iter().collect();
        found.sort_by_key(|(job, _)| *job);
        found
    }

    #[test]
    fn a_job_alone_differs_from_nobody() {
        assert_eq!(differences([]), []);
        assert_eq!(differences([(1, [0, 0, 0]), (1, [0, 1, 1]), (1, [1, 0, 0])]), []);
    }

    #[test]
    fn the_first_part_that_differs_is_named() {
        for (other, why) in
            [([1, 0, 0], Workers), ([0, 1, 0], Seeds), ([0, 1, 1], Seeds), ([0, 0, 1], Samples)]
        {
            assert_eq!(differences([(1, [0, 0, 0]), (2, other)]), [(1, why), (2, why)]);
        }
    }

    #[test]
    fn each_job_is_compared_with_the_closest() {
        let names = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]];
        assert_eq!(differences((1..).zip(names)), [(3, Samples), (4, Seeds), (5, Workers)]);
    }

    #[test]
    fn jobs_in_different_epochs_are_alike_if_any_epoch_was() {
        assert_eq!(differences([(1, [0, 0, 0]), (1, [0, 1, 1]), (2, [0, 0, 0])]), []);
    }

    #[test]
    fn the_oldest_names_are_forgotten() {
        let after =
            |later| differences(std::iter::once((1, [0; 3])).chain(vec![(2, [1; 3]); later])).len();
        assert_eq!((after(KEPT - 1), after(KEPT)), (2, 0));
    }
}
