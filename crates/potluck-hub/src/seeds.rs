//! The seeds of rows whose order a trainer chooses.
//!
//! Stored states resume byte for byte only as long as this function stays as it is.

use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use crate::protocol::{Item, Key};

/// Gives each key the seed of its position in the pass.
///
/// Samples that are fetched `together` draw from one random stream, so each depends on the
/// whole batch. Their seeds say so, and only an identical batch finds them by their seeds.
pub fn items(keys: Vec<Key>, pass_seed: u64, first_position: u64, together: bool) -> Vec<Item> {
    let absorb = |seed, key: &Key| match key {
        Key::Index(index) => hash(&index.to_le_bytes(), seed),
        Key::Pickled(bytes) => hash(bytes, seed),
    };
    let seed = if together { keys.iter().fold(pass_seed, absorb) } else { pass_seed };
    keys.into_iter()
        .zip(names(seed, first_position))
        .map(|(key, seed)| Item { key, seed })
        .collect()
}

/// A number for each position of a pass, which does not depend on the batch size.
pub fn names(pass_seed: u64, first_position: u64) -> impl Iterator<Item = u64> {
    (0..).map(move |offset| hash(&first_position.wrapping_add(offset).to_le_bytes(), pass_seed))
}
