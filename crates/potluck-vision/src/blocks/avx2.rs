//! The operations of [`portable`](super::portable), with AVX2.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{Block, Floats, Integers, LANES, WEIGHT_BITS};

/// Each vector takes four bytes from either half of the block, so that packing restores their order.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(block: Block) -> [__m256i; 4] {
    let quarter = |first: i32| {
        // An index with its top bit set selects a zero.
        let [a, b, c, d] = [first, first + 1, first + 2, first + 3].map(|index| !0xff | index);
        _mm256_shuffle_epi8(cast(block), _mm256_setr_epi32(a, b, c, d, a, b, c, d))
    };
    [quarter(0), quarter(4), quarter(8), quarter(12)]
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn integers(block: Block) -> Integers {
    cast(spread(block))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn bytes(values: Integers) -> Block {
    let [a, b, c, d] = cast(values);
    cast(_mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn floats(block: Block) -> Floats {
    let ([a, b, c, d], float) = (spread(block), |vector| _mm256_cvtepi32_ps(vector));
    cast([float(a), float(b), float(c), float(d)])
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn whole_bytes(values: Floats) -> Block {
    let ([a, b, c, d], whole) = (cast(values), |vector| _mm256_cvttps_epi32(vector));
    bytes(cast([whole(a), whole(b), whole(c), whole(d)]))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn weighted_sum(terms: impl Iterator<Item = Block>, weights: &[i32]) -> Block {
    let mut sums = [_mm256_set1_epi32(1 << (WEIGHT_BITS - 1)); 4];
    for (weight, term) in weights.iter().zip(terms) {
        for (sum, values) in sums.iter_mut().zip(spread(term)) {
            *sum = _mm256_add_epi32(*sum, _mm256_mullo_epi32(values, _mm256_set1_epi32(*weight)));
        }
    }
    for sum in &mut sums {
        *sum = _mm256_srai_epi32::<WEIGHT_BITS>(*sum);
    }
    bytes(cast(sums))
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
