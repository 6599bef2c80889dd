//! The operations on blocks in plain Rust, for any CPU. The AVX2 versions must give the same
//! results.

use super::lanes::{Block, Floats, Integers, LANES, WEIGHT_BITS};

#[inline(always)]
pub fn integers(block: Block) -> Integers {
    block.map(i32::from)
}

/// Each value, clamped to a byte.
#[inline(always)]
pub fn bytes(values: Integers) -> Block {
    values.map(|value| value.clamp(0, 255) as u8)
}

#[inline(always)]
pub fn floats(block: Block) -> Floats {
    block.map(f32::from)
}

/// The whole part of each value, clamped to a byte. The values must fit an `i32`.
#[inline(always)]
pub fn whole_bytes(values: Floats) -> Block {
    values.map(|value| value as u8)
}

/// In each lane, the sum of `terms` times `weights`, rounded and clamped to a byte.
#[inline(always)]
pub fn weighted_sum(terms: impl Iterator<Item = Block>, weights: &[i32]) -> Block {
    let mut sums = [1_i32 << (WEIGHT_BITS - 1); LANES];
    for (weight, term) in weights.iter().zip(terms) {
        for (sum, byte) in sums.iter_mut().zip(term) {
            *sum = sum.wrapping_add(i32::from(byte).wrapping_mul(*weight));
        }
    }
    bytes(sums.map(|sum| sum >> WEIGHT_BITS))
}

#[inline(always)]
pub fn transpose(rows: &[Block; LANES], columns: &mut [Block; LANES]) {
    for (x, column) in columns.iter_mut().enumerate() {
        *column = std::array::from_fn(|y| rows[y][x]);
    }
}
