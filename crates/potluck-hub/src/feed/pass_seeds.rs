//! The seeds of passes in fixed order. Jobs share rows only if they use the same seed.

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use crate::protocol::PassSeed;

/// This many answers are remembered, for trainers that lag behind.
const KEPT: usize = 16_384;

/// The answers that were given, newest first, each with the job that got it.
#[derive(Debug, Default)]
pub struct PassSeeds(VecDeque<(u64, PassSeed)>);

impl PassSeeds {
    /// Two ranks of a job get one seed exactly if torch would give them the same draws. Within that
    /// rule, a rank gets the seed that the same rank of another job has for the same pass.
    pub fn agree(&mut self, job: u64, proposal: PassSeed) -> PassSeed {
        let of_job = || self.0.iter().filter(|(known, _)| *known == job).map(|(_, given)| given);
        let is_new = |seed: &u64| of_job().all(|given| given.seed != *seed);
        let earlier = || self.0.iter().rev().map(|(_, given)| given);
        let of_pass = earlier().filter(|given| given.pass_and_rank == proposal.pass_and_rank);
        // If the ranks of another job draw alike, only one of them may have asked so far. Its seed
        // is then found by the generators, and not by the rank.
        let of_generators = earlier().filter(|given| given.generators == proposal.generators);
        let mut candidates =
            of_pass.chain(of_generators).map(|given| given.seed).chain([proposal.seed]);
        let seed = (of_job()
            .find(|given| given.generators == proposal.generators)
            .map(|given| given.seed))
        .or_else(|| candidates.find(is_new))
        .unwrap_or_else(|| hash(&proposal.generators.to_le_bytes(), proposal.seed) >> 1);
        let agreed = PassSeed { seed, ..proposal };
        self.0.truncate(KEPT);
        self.0.push_front((job, agreed));
        agreed
    }
}
