//! Pillow's box blur, its Gaussian blur that is made of boxes, and a true separable filter.

use potluck_core::{Error, Result};

use crate::blocks::{Block, each_lane, vectorized};
use crate::lines;
use crate::pixels::Pixels;
use crate::resize::fixed_point;

const MAX_RADIUS: f32 = 4096.0;

/// The radius of the box that, applied `passes` times, spreads a pixel as this Gaussian does.
/// The formula is from Gwosdek and others, "Theoretical foundations of Gaussian convolution by
/// extended box filtering" (2011).
pub fn box_radius(sigma: f32, passes: u8) -> f32 {
    let variance = sigma * sigma / f32::from(passes);
    let length = (12.0 * f64::from(variance) + 1.0).sqrt() as f32;
    let whole = ((f64::from(length) - 1.0) / 2.0).floor() as f32;
    let excess = (2.0 * whole + 1.0) * (whole * (whole + 1.0) - 3.0 * variance);
    whole + excess / (6.0 * (variance - (whole + 1.0) * (whole + 1.0)))
}

/// Averages `passes` times across and then as often down. Edge pixels repeat outwards.
pub fn with_boxes(pixels: &Pixels, radii: [f32; 2], passes: u8) -> Result<Pixels> {
    if passes == 0 || !radii.iter().all(|radius| (0.0..MAX_RADIUS).contains(radius)) {
        return Err(Error::invalid(format!("no blur has {passes} passes of radii {radii:?}")));
    }
    let repeated = |radius: f32| {
        let mut before = Vec::new();
        move |line: &[Block], out: &mut [Block]| {
            average(radius, line, out);
            for _ in 1..passes {
                out.clone_into(&mut before);
                average(radius, &before, out);
            }
        }
    };
    let (width, height) = pixels.size();
    let across = lines::across(pixels, width, &mut repeated(radii[0]));
    Ok(lines::down(&across, height, &mut repeated(radii[1])))
}

vectorized!(
    /// The fraction of the radius weighs the two pixels just outside the box.
    fn average(radius: f32, line: &[Block], out: &mut [Block]) {
        const ONE: u32 = 1 << 24;
        let (reach, last) = (radius as usize, line.len() - 1);
        let inner = (ONE as f32 / (radius * 2.0 + 1.0)) as u32;
        let outer = ONE.wrapping_sub((2 * reach as u32 + 1).wrapping_mul(inner)) / 2;

        let first = blocks::integers(line[0]);
        let mut sums = each_lane(|at| first[at] * (reach as i32 + 1));
        for x in 0..reach {
            let next = blocks::integers(line[x.min(last)]);
            sums = each_lane(|at| sums[at] + next[at]);
        }
        let mut ahead = blocks::integers(line[reach.min(last)]);
        for (x, block) in out.iter_mut().enumerate() {
            let behind = blocks::integers(line[x.saturating_sub(reach + 1)]);
            sums = each_lane(|at| sums[at] + ahead[at] - behind[at]);
            ahead = blocks::integers(line[(x + reach + 1).min(last)]);
            *block = blocks::bytes(each_lane(|at| {
                let edges = ((behind[at] + ahead[at]) as u32).wrapping_mul(outer);
                let total = (sums[at] as u32).wrapping_mul(inner).wrapping_add(edges);
                (total.wrapping_add(ONE / 2) >> 24) as i32
            }));
        }
    }
);

/// Filters across with `weights[0]` and down with `weights[1]`. The image is mirrored at its edges,
/// as torch pads it.
pub fn with_weights(pixels: &Pixels, weights: [&[f64]; 2]) -> Result<Pixels> {
    let (width, height) = pixels.size();
    let fits = |weights: &[f64], side: usize| weights.len() % 2 == 1 && weights.len() / 2 < side;
    if !fits(weights[0], width) || !fits(weights[1], height) {
        return Err(Error::invalid("a filter must be odd, and under twice as long as the image"));
    }
    let filter = |weights: &[f64]| {
        let mut weights: Vec<_> = weights.iter().copied().map(fixed_point).collect();
        while let [0, rest @ .., 0] = &weights[..] {
            weights = rest.to_vec();
        }
        let (reach, mut padded) = (weights.len() / 2, Vec::new());
        move |line: &[Block], out: &mut [Block]| {
            padded.clear();
            padded.extend(line[1..][..reach].iter().rev());
            padded.extend(line);
            padded.extend(line.iter().rev().skip(1).take(reach));
            slide(&weights, &padded, out);
        }
    };
    let across = lines::across(pixels, width, &mut filter(weights[0]));
    Ok(lines::down(&across, height, &mut filter(weights[1])))
}

vectorized!(
    fn slide(weights: &[i32], line: &[Block], out: &mut [Block]) {
        for (block, neighbours) in out.iter_mut().zip(line.windows(weights.len())) {
            *block = blocks::weighted_sum(neighbours.iter().copied(), weights);
        }
    }
);
