//! Pillow's conversions from RGB to grey, and between RGB and HSV.
//!
//! For HSV Pillow mixes floats and doubles. These formulas need only floats, and agree with it on
//! every colour.

use crate::blocks::{each_lane, vectorized};
use crate::plane::{Plane, map_blocks};

vectorized!(
    pub fn gray(rgb: &[Plane; 3]) -> Plane {
        let [gray] = map_blocks(rgb.each_ref(), |[red, green, blue]| {
            let (r, g, b) =
                (blocks::integers(red), blocks::integers(green), blocks::integers(blue));
            // These are the weights of ITU-R BT.601, in 65,536ths.
            let sum = |at: usize| 19595 * r[at] + 38470 * g[at] + 7471 * b[at];
            [blocks::bytes(each_lane(|at| (sum(at) + (1 << 15)) >> 16))]
        });
        gray
    }
);

vectorized!(
    pub fn to_hsv(rgb: &[Plane; 3]) -> [Plane; 3] {
        map_blocks(rgb.each_ref(), |[red, green, blue]| {
            let most = each_lane(|at| red[at].max(green[at]).max(blue[at]));
            let range = each_lane(|at| most[at] - red[at].min(green[at]).min(blue[at]));
            let (r, g, b) = (blocks::floats(red), blocks::floats(green), blocks::floats(blue));
            let (value, range) = (blocks::floats(most), blocks::floats(range));
            let hue = each_lane(|at| of_255(hue_of([r[at], g[at], b[at]], value[at], range[at])));
            let saturation = each_lane(|at| of_255(range[at] / at_least_one(value[at])));
            [blocks::whole_bytes(hue), blocks::whole_bytes(saturation), most]
        })
    }
);

#[inline(always)]
fn at_least_one(value: f32) -> f32 {
    if value > 1.0 { value } else { 1.0 }
}

/// The hue as a share of the whole circle.
#[inline(always)]
fn hue_of([red, green, blue]: [f32; 3], most: f32, range: f32) -> f32 {
    let (sector, before, after) = if red == most {
        (0.0, blue, green)
    } else if green == most {
        (2.0, red, blue)
    } else {
        (4.0, green, red)
    };
    let (middle, side) = if before < after { (after, 1.0) } else { (before, -1.0) };
    let sixths = sector + side - side * ((most - middle) / at_least_one(range));
    let hue = sixths / 6.0 + if sixths < 0.0 { 1.0 } else { 0.0 };
    if range == 0.0 { 0.0 } else { hue }
}

/// The whole part of the exact product with 255, which a float may round up to the next.
#[inline(always)]
fn of_255(share: f32) -> f32 {
    let whole = (share * 255.0).floor();
    if share * 256.0 - whole < share { whole - 1.0 } else { whole }
}

vectorized!(
    pub fn from_hsv(hsv: &[Plane; 3]) -> [Plane; 3] {
        map_blocks(hsv.each_ref(), |[hue, saturation, value]| {
            let (hue, saturation) = (blocks::floats(hue), blocks::floats(saturation));
            let most = blocks::floats(value);
            // A channel is at its most within a sixth of the circle from its own hue, and falls to
            // its least over the next sixth. In half steps of the hue, a sixth is 85.
            let channel = |own: f32| {
                blocks::whole_bytes(each_lane(|at| {
                    let distance = 255.0 - (255.0 - 2.0 * (hue[at] - own).abs()).abs();
                    let fall = (distance - 85.0).clamp(0.0, 85.0) * most[at] * saturation[at];
                    most[at] - (fall / (85.0 * 255.0)).round_ties_even()
                }))
            };
            [channel(0.0), channel(85.0), channel(170.0)]
        })
    }
);
