//! Draws with replacement. They are interchangeable between trainers, so the hub makes them.

use potluck_core::{Error, Result};
use rand::RngExt;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::SmallRng;

use crate::protocol::Profile;

#[derive(Debug)]
pub enum ReplacementSampler {
    Uniform(u32),
    Weighted(WeightedIndex<f64>),
}

impl ReplacementSampler {
    /// Takes the weights out of `profile`.
    pub fn of(profile: &mut Profile) -> Result<Option<Self>> {
        let Some(weights) = profile.weights.take() else { return Ok(None) };
        if weights.is_empty() && profile.samples > 0 {
            return Ok(Some(Self::Uniform(profile.samples)));
        }
        let weighted = WeightedIndex::new(weights).map_err(|error| {
            Error::invalid(format!("the sampler's weights are unusable: {error}"))
        })?;
        Ok(Some(Self::Weighted(weighted)))
    }

    pub fn draw(&self, count: usize, rng: &mut SmallRng) -> Vec<u32> {
        let draw = |_| match self {
            Self::Uniform(len) => rng.random_range(0..*len),
            Self::Weighted(weights) => rng.sample(weights) as u32,
        };
        (0..count).map(draw).collect()
    }
}
