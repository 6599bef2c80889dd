//! Flips, converts and normalises, in the one pass that writes the output.

use potluck_core::{Error, Result};

use crate::{Image, Job, Rectangle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Bytes by row, column and channel, as in the source.
    Pixels,
    /// Bytes by channel, row and column.
    Planes,
    /// The same order in `f32`. A byte `b` of channel `c` becomes `b * scale[c] + offset[c]`.
    FloatPlanes { scale: [f32; 3], offset: [f32; 3] },
}

impl Format {
    pub(crate) fn pixel_bytes(self) -> usize {
        if matches!(self, Self::FloatPlanes { .. }) { 3 * size_of::<f32>() } else { 3 }
    }
}

#[allow(unsafe_code)]
pub fn write(image: Image, window: Rectangle, job: &Job, output: &mut [u8]) -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, which is all that the function needs.
        return unsafe { write_with_avx2(image, window, job, output) };
    }
    write_rows(image, window, job, output)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn write_with_avx2(image: Image, window: Rectangle, job: &Job, output: &mut [u8]) -> Result<()> {
    write_rows(image, window, job, output)
}

/// Inlined, so that the compiler vectorises it for the instructions of each caller.
#[inline(always)]
fn write_rows(image: Image, window: Rectangle, job: &Job, output: &mut [u8]) -> Result<()> {
    let (pixels, width) = (image.bytes.as_chunks::<3>().0, window.width as usize);
    let rows = (0..window.height).map(|y| {
        let y = window.top + if job.flips_vertically { window.height - 1 - y } else { y };
        &pixels[y as usize * image.width as usize + window.left as usize..][..width]
    });
    match job.format {
        Format::Pixels => {
            for (row, target) in rows.zip(output.as_chunks_mut().0.chunks_exact_mut(width)) {
                target.copy_from_slice(row);
                if job.flips_horizontally {
                    target.reverse();
                }
            }
        }
        Format::Planes => write_planes(rows, width, job, output, |_, byte| byte),
        Format::FloatPlanes { scale, offset } => {
            let floats = bytemuck::try_cast_slice_mut(output)
                .map_err(|_| Error::invalid("the output is not aligned for floats"))?;
            let convert = |channel: usize, byte| f32::from(byte) * scale[channel] + offset[channel];
            write_planes(rows, width, job, floats, convert);
        }
    }
    Ok(())
}

#[inline(always)]
fn write_planes<'a, T>(
    rows: impl Iterator<Item = &'a [[u8; 3]]>,
    width: usize,
    job: &Job,
    output: &mut [T],
    convert: impl Fn(usize, u8) -> T,
) {
    let (red, rest) = output.split_at_mut(output.len() / 3);
    let (green, blue) = rest.split_at_mut(red.len());
    let [red, green, blue] = [red, green, blue].map(|plane| plane.chunks_exact_mut(width));
    for (row, ((red, green), blue)) in rows.zip(red.zip(green).zip(blue)) {
        for (pixel, ((r, g), b)) in row.iter().zip(red.iter_mut().zip(&mut *green).zip(&mut *blue))
        {
            (*r, *g, *b) = (convert(0, pixel[0]), convert(1, pixel[1]), convert(2, pixel[2]));
        }
        if job.flips_horizontally {
            // The rows are still in the nearest cache, and this keeps the loop above simple.
            red.reverse();
            green.reverse();
            blue.reverse();
        }
    }
}
