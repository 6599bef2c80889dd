//! Work on each byte by itself.

use crate::blocks::{each_lane, vectorized};
use crate::plane::{Canvas, Plane, map_blocks};

/// A value for each byte.
pub type Table<T> = [T; 256];

vectorized!(
    /// Pillow's `blend`, of two planes of one size. `alpha` must be less than a million. Pillow
    /// `rounds` the results since 13.1, and cut off their fractions before.
    pub fn blend(from: &Plane, to: &Plane, alpha: f32, rounds: bool) -> Plane {
        let bias = if rounds { 0.5 } else { 0.0 };
        let [blended] = map_blocks([from, to], |[from, to]| {
            let (from, to) = (blocks::floats(from), blocks::floats(to));
            [blocks::whole_bytes(each_lane(|at| from[at] + alpha * (to[at] - from[at]) + bias))]
        });
        blended
    }
);

pub fn look_up(plane: &Plane, table: &Table<u8>) -> Plane {
    let mut canvas = Canvas::new(plane.width, plane.height);
    for (out, row) in canvas.rows().zip(plane.rows()) {
        look_up_row(row, table, out);
    }
    canvas.finish()
}

/// Writes the value of each byte, plane after plane. AVX2's gather is slower than single loads.
pub fn widen(planes: &[Plane], tables: &[Table<f32>], out: &mut [f32]) {
    let mut out = out.chunks_exact_mut(planes[0].width);
    for (plane, table) in planes.iter().zip(tables) {
        for (row, out) in plane.rows().zip(&mut out) {
            look_up_row(row, table, out);
        }
    }
}

/// Like [`widen`], for memory that is cold. An ordinary store would first fetch what it overwrites.
#[allow(unsafe_code)]
pub fn widen_past_cache(planes: &[Plane], tables: &[Table<f32>], out: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if planes[0].width.is_multiple_of(8)
        && is_x86_feature_detected!("avx2")
        && let Ok(out) = bytemuck::try_cast_slice_mut(out)
    {
        // SAFETY: the CPU has AVX2.
        return unsafe { stream_widened(planes, tables, out) };
    }
    widen(planes, tables, out);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[allow(unsafe_code)]
fn stream_widened(planes: &[Plane], tables: &[Table<f32>], out: &mut [std::arch::x86_64::__m256]) {
    use std::arch::x86_64::{_mm_sfence, _mm256_setr_ps, _mm256_stream_ps};
    let mut out = out.chunks_exact_mut(planes[0].width / 8);
    for (plane, table) in planes.iter().zip(tables) {
        for (row, out) in plane.rows().zip(&mut out) {
            for (vector, bytes) in out.iter_mut().zip(row.as_chunks().0) {
                let word = u64::from_le_bytes(*bytes);
                let at = |lane: u32| table[usize::from((word >> (8 * lane)) as u8)];
                let values = _mm256_setr_ps(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
                // SAFETY: the place is an aligned vector, which is not read before the fence.
                unsafe { _mm256_stream_ps(std::ptr::from_mut(vector).cast(), values) };
            }
        }
    }
    _mm_sfence();
}

/// Writes the value of each byte, pixel after pixel.
pub fn widen_packed(planes: &[Plane], tables: &[Table<f32>], out: &mut [f32]) {
    let views: Vec<_> = planes.iter().map(Plane::view).collect();
    for (y, out) in out.chunks_exact_mut(planes.len() * planes[0].width).enumerate() {
        for (band, (view, table)) in views.iter().zip(tables).enumerate() {
            for (pixel, byte) in out.chunks_exact_mut(planes.len()).zip(view.row(y)) {
                pixel[band] = table[usize::from(*byte)];
            }
        }
    }
}

fn look_up_row<T: Copy>(row: &[u8], table: &Table<T>, out: &mut [T]) {
    for (value, byte) in out.iter_mut().zip(row) {
        *value = table[usize::from(*byte)];
    }
}

pub fn histogram(plane: &Plane) -> Table<u64> {
    // Neighbouring pixels are often equal. With a single table, each increment would wait for the
    // one before.
    let mut counts = [[0; 256]; 4];
    for row in plane.rows() {
        let (fours, rest) = row.as_chunks::<4>();
        let mut count = |bytes: &[u8]| {
            counts.iter_mut().zip(bytes).for_each(|(counts, byte)| counts[usize::from(*byte)] += 1);
        };
        fours.iter().for_each(|bytes| count(bytes));
        count(rest);
    }
    std::array::from_fn(|byte| counts.iter().map(|counts| counts[byte]).sum())
}
