//! Work on each byte by itself.

use crate::blocks::{each_lane, vectorized};
use crate::plane::{Canvas, Plane, map_blocks};

/// A value for each byte.
pub type Table<T> = [T; 256];

vectorized!(
    /// Pillow's `blend`, of two planes of one size. `alpha` must be less than a million.
    pub fn blend(from: &Plane, to: &Plane, alpha: f32) -> Plane {
        let [blended] = map_blocks([from, to], |[from, to]| {
            let (from, to) = (blocks::floats(from), blocks::floats(to));
            [blocks::whole_bytes(each_lane(|at| from[at] + alpha * (to[at] - from[at])))]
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
    if planes[0].width % 4 == 0
        && let Ok(out) = bytemuck::try_cast_slice_mut::<_, std::arch::x86_64::__m128>(out)
    {
        use std::arch::x86_64::{_mm_sfence, _mm_stream_ps};
        let mut out = out.chunks_exact_mut(planes[0].width / 4);
        for (plane, table) in planes.iter().zip(tables) {
            for (row, out) in plane.rows().zip(&mut out) {
                for (four, bytes) in out.iter_mut().zip(row.as_chunks::<4>().0) {
                    let values = bytemuck::cast(bytes.map(|byte| table[usize::from(byte)]));
                    // SAFETY: the place is an aligned vector, which is not read before the fence.
                    unsafe { _mm_stream_ps(std::ptr::from_mut(four).cast(), values) };
                }
            }
        }
        // SAFETY: every x86-64 CPU has this instruction.
        return unsafe { _mm_sfence() };
    }
    widen(planes, tables, out);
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
    // Neighbours are often equal, and would wait for each other at a single counter.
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
