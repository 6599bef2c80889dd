//! Pillow's conversions from RGB to grey, and between RGB and HSV.

use crate::blocks::{byte_of_double, vectorized};
use crate::plane::{Canvas, Plane};

vectorized!(
    pub fn gray(rgb: &[Plane; 3]) -> Plane {
        let mut canvas = Canvas::new(rgb[0].width, rgb[0].height);
        let rows = rgb[0].rows().zip(rgb[1].rows()).zip(rgb[2].rows());
        for (out, ((red, green), blue)) in canvas.rows().zip(rows) {
            for (byte, ((red, green), blue)) in out.iter_mut().zip(red.iter().zip(green).zip(blue))
            {
                // These are the weights of ITU-R BT.601, in 65,536ths.
                let sum =
                    19595 * u32::from(*red) + 38470 * u32::from(*green) + 7471 * u32::from(*blue);
                *byte = ((sum + (1 << 15)) >> 16) as u8;
            }
        }
        canvas.finish()
    }
);

vectorized!(
    pub fn to_hsv(rgb: &[Plane; 3]) -> Vec<Plane> {
        convert(rgb, hsv_of)
    }
);

vectorized!(
    pub fn from_hsv(hsv: &[Plane; 3]) -> Vec<Plane> {
        convert(hsv, rgb_of)
    }
);

#[inline(always)]
fn convert(planes: &[Plane; 3], pixel: impl Fn(u8, u8, u8) -> (u8, u8, u8)) -> Vec<Plane> {
    let [mut a, mut b, mut c] = [(); 3].map(|()| Canvas::new(planes[0].width, planes[0].height));
    let rows = planes[0].rows().zip(planes[1].rows()).zip(planes[2].rows());
    for (((a, b), c), ((x, y), z)) in a.rows().zip(b.rows()).zip(c.rows()).zip(rows) {
        for (((a, b), c), ((x, y), z)) in a.iter_mut().zip(b).zip(c).zip(x.iter().zip(y).zip(z)) {
            (*a, *b, *c) = pixel(*x, *y, *z);
        }
    }
    vec![a.finish(), b.finish(), c.finish()]
}

#[inline(always)]
fn hsv_of(red: u8, green: u8, blue: u8) -> (u8, u8, u8) {
    let (most, least) = (red.max(green).max(blue), red.min(green).min(blue));
    // A grey has no range. Dividing by 1 instead gives it a hue and a saturation of zero.
    let lack =
        |channel: u8| f64::from(f32::from(most - channel) / f32::from((most - least).max(1)));
    let (sector, rising, falling) = if red == most {
        (0_u8, blue, green)
    } else if green == most {
        (2, red, blue)
    } else {
        (4, green, red)
    };
    let sixths = (f64::from(sector) + lack(rising) - lack(falling)) as f32;
    let turns = f64::from(sixths) / 6.0 + 1.0;
    let hue = (turns - turns.floor()) as f32;
    let saturation = f32::from(most - least) / f32::from(most.max(1));
    (byte_of_double(f64::from(hue) * 255.0), byte_of_double(f64::from(saturation) * 255.0), most)
}

#[inline(always)]
fn rgb_of(hue: u8, saturation: u8, value: u8) -> (u8, u8, u8) {
    let (sector, rest) = (u16::from(hue) * 6 / 255, u16::from(hue) * 6 % 255);
    let (along, saturation) = (f32::from(rest) / 255.0, f32::from(saturation) / 255.0);
    let dimmed = |by: f64| byte_of_double(f64::from(value) * (1.0 - by) + 0.5);
    let least = dimmed(saturation.into());
    let middle = dimmed(if sector % 2 == 1 {
        f64::from(saturation * along)
    } else {
        f64::from(saturation) * (1.0 - f64::from(along))
    });
    // A channel is at its most in the two sectors around its own hue, and least opposite them.
    let channel = |own: u16| match (sector + 6 - own) % 6 {
        0 | 5 => value,
        2 | 3 => least,
        _ => middle,
    };
    (channel(0), channel(2), channel(4))
}
