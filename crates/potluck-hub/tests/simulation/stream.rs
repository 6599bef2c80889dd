//! The rows of a finite stream's lanes, as torch's workers would read them.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use potluck_hub::protocol::LaneName;
use rustc_hash::FxBuildHasher;

use crate::memory::Sample;
use crate::scenario::{Dataset, Script};

/// One iteration of one worker over its part of the dataset.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub name: LaneName,
    pub len: u64,
    worker: u32,
    workers: u32,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl Stream {
    /// A persistent worker's rows depend on its `earlier` iteration, and on how far that was read.
    pub fn new(
        dataset: &Dataset,
        script: &Script,
        worker: u32,
        iteration: u64,
        earlier: Option<(LaneName, u64)>,
    ) -> Self {
        let (workers, seeds) = (script.workers, hash((script.shuffle_seed, iteration, earlier)));
        let name = LaneName { worker: hash((worker, workers)), seeds, start: 0 };
        let len = dataset.len.saturating_sub(worker).div_ceil(workers).into();
        Self { name, len, worker, workers }
    }

    pub fn index(&self, row: u64) -> u32 {
        row as u32 * self.workers + self.worker
    }

    /// Those of the rows that exist.
    pub fn samples(&self, rows: Range<u64>) -> Vec<Sample> {
        let sample =
            |row| Sample { index: self.index(row), seed: hash((self.name, row)), quirk: 0 };
        (rows.start..rows.end.min(self.len)).map(sample).collect()
    }
}
