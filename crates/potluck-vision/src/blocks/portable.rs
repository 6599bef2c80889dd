//! The operations on blocks, as they are defined.

use super::{Block, LANES, WEIGHT_BITS};

/// In each lane, the sum of `terms` times `weights`, rounded and held to a byte.
#[inline(always)]
pub fn weighted_sum(terms: &[Block], weights: &[i32]) -> Block {
    let mut sums = [1_i32 << (WEIGHT_BITS - 1); LANES];
    for (term, weight) in terms.iter().zip(weights) {
        for (sum, byte) in sums.iter_mut().zip(term) {
            *sum = sum.wrapping_add(i32::from(*byte).wrapping_mul(*weight));
        }
    }
    sums.map(|sum| (sum >> WEIGHT_BITS).clamp(0, 255) as u8)
}

#[inline(always)]
pub fn transpose(rows: &[Block; LANES], columns: &mut [Block; LANES]) {
    for (x, column) in columns.iter_mut().enumerate() {
        *column = std::array::from_fn(|y| rows[y][x]);
    }
}
