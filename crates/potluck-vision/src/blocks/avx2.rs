//! The operations of [`portable`](super::portable), with AVX2.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Block, LANES, WEIGHT_BITS};

#[inline]
#[target_feature(enable = "avx2")]
pub fn weighted_sum(terms: &[Block], weights: &[i32]) -> Block {
    // Each sum takes four bytes from either half of a vector, so that packing restores their order.
    // An index with its top bit set selects a zero.
    let widening = |first: i32| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|byte| !0xff | (first + byte));
        _mm256_setr_epi32(a, b, c, d, a, b, c, d)
    };
    let widenings = [widening(0), widening(4), widening(8), widening(12)];
    let mut sums = [_mm256_set1_epi32(1 << (WEIGHT_BITS - 1)); 4];
    for (term, weight) in terms.iter().zip(weights) {
        let (bytes, weight) = (cast(*term), _mm256_set1_epi32(*weight));
        for (sum, widening) in sums.iter_mut().zip(widenings) {
            let product = _mm256_mullo_epi32(_mm256_shuffle_epi8(bytes, widening), weight);
            *sum = _mm256_add_epi32(*sum, product);
        }
    }
    let whole = |at: usize| _mm256_srai_epi32::<WEIGHT_BITS>(sums[at]);
    let halves = (_mm256_packs_epi32(whole(0), whole(1)), _mm256_packs_epi32(whole(2), whole(3)));
    cast(_mm256_packus_epi16(halves.0, halves.1))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn transpose(rows: &[Block; LANES], columns: &mut [Block; LANES]) {
    const HALF: usize = LANES / 2;
    for (side, columns) in columns.chunks_exact_mut(HALF).enumerate() {
        // Shuffles stay within half a vector, so each half holds a square of 16 by 16.
        let half = |y: usize| cast::<_, [__m128i; 2]>(rows[y])[side];
        let mut square = [_mm256_setzero_si256(); HALF];
        for (y, row) in square.iter_mut().enumerate() {
            *row = _mm256_set_m128i(half(y + HALF), half(y));
        }
        // Interleaving rotates the eight bits of a byte's place by one, so four swap x and y.
        for _ in 0..4 {
            let before = square;
            for y in 0..HALF / 2 {
                square[2 * y] = _mm256_unpacklo_epi8(before[y], before[y + HALF / 2]);
                square[2 * y + 1] = _mm256_unpackhi_epi8(before[y], before[y + HALF / 2]);
            }
        }
        for (column, vector) in columns.iter_mut().zip(square) {
            *column = cast(vector);
        }
    }
}
