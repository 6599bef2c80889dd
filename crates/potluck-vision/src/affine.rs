//! Pillow's affine `transform`, with its bilinear and bicubic filters.

use potluck_core::{Error, Result};

use crate::blocks::vectorized;
use crate::plane::{Canvas, Plane};

/// A pixel's neighbours lie at most this far outside the image.
const BORDER: usize = 2;
/// Below this no coordinate overflows.
const MAX_ENTRY: f64 = 1e100;

/// Draws `source` over `background`. `matrix` takes a place in the result to one in the source.
pub fn transform(
    source: &[Plane],
    background: &[Plane],
    matrix: [f64; 6],
    is_bicubic: bool,
) -> Result<Vec<Plane>> {
    if source.len() != background.len() || !matrix.iter().all(|it| it.abs() < MAX_ENTRY) {
        return Err(Error::invalid(format!("these images cannot be transformed by {matrix:?}")));
    }
    let (width, height) = (background[0].width, background[0].height);
    let background: Vec<_> = background.iter().map(Plane::view).collect();
    let bordered: Vec<_> = source.iter().map(bordered).collect();
    let mut canvases: Vec<_> = source.iter().map(|_| Canvas::new(width, height)).collect();
    let mut rows: Vec<_> = canvases.iter_mut().map(Canvas::rows).collect();
    let (mut places, mut scratch) = (Places::new(&source[0], width), Scratch::new(width));
    for y in 0..height {
        locate(&mut places, matrix, y);
        let outs = rows.iter_mut().filter_map(Iterator::next);
        for ((out, source), background) in outs.zip(&bordered).zip(&background) {
            out.copy_from_slice(background.row(y));
            sample(source, &places, is_bicubic, &mut scratch, out);
        }
    }
    drop(rows);
    Ok(canvases.into_iter().map(Canvas::finish).collect())
}

/// The plane with its outermost pixels repeated, so that no neighbour needs a test.
fn bordered(plane: &Plane) -> Vec<u8> {
    let mut bytes = Vec::with_capacity((plane.width + 2 * BORDER) * (plane.height + 2 * BORDER));
    let view = plane.view();
    for y in 0..plane.height + 2 * BORDER {
        let row = view.row(y.saturating_sub(BORDER).min(plane.height - 1));
        bytes.extend([row[0]; BORDER]);
        bytes.extend(row);
        bytes.extend([row[row.len() - 1]; BORDER]);
    }
    bytes
}

/// Where the pixels of one row of the result lie in the source.
struct Places {
    source_size: (f64, f64),
    stride: usize,
    /// The first of each pixel's 4 by 4 neighbours in the bordered plane.
    corners: Vec<usize>,
    is_inside: Vec<bool>,
    /// How far each pixel lies from its second neighbour towards its third.
    across: Vec<f64>,
    down: Vec<f64>,
    /// A shift or a shear meets whole pixels in one direction, and needs no filter there.
    is_whole_across: bool,
    is_whole_down: bool,
}

impl Places {
    fn new(source: &Plane, width: usize) -> Self {
        Self {
            source_size: (source.width as f64, source.height as f64),
            stride: source.width + 2 * BORDER,
            corners: vec![0; width],
            is_inside: vec![false; width],
            across: vec![0.0; width],
            down: vec![0.0; width],
            is_whole_across: false,
            is_whole_down: false,
        }
    }
}

vectorized!(
    fn locate(places: &mut Places, matrix: [f64; 6], y: usize) {
        const WHOLE: f64 = (1_u64 << 52) as f64;
        let ([a, b, c, d, e, f], y) = (matrix, y as f64 + 0.5);
        let ((width, height), stride) = (places.source_size, places.stride as f64);
        let fractions = places.across.iter_mut().zip(&mut places.down);
        let all = places.corners.iter_mut().zip(&mut places.is_inside).zip(fractions);
        for (x, ((corner, is_inside), (across, down))) in all.enumerate() {
            let x = f64::from(x as i32) + 0.5;
            let (x, y) = (a * x + b * y + c, d * x + e * y + f);
            *is_inside = (x >= 0.0) & (x < width) & (y >= 0.0) & (y < height);
            let (x, y) = if *is_inside { (x - 0.5, y - 0.5) } else { (0.0, 0.0) };
            (*across, *down) = (x - x.floor(), y - y.floor());
            // Unlike a cast, this is vectorised: the sum has the whole number in its lowest bits.
            let offset = (y.floor() + 1.0) * stride + x.floor() + 1.0;
            *corner = ((offset + WHOLE).to_bits() - WHOLE.to_bits()) as usize;
        }
        places.is_whole_across = places.across.iter().all(|fraction| *fraction == 0.0);
        places.is_whole_down = places.down.iter().all(|fraction| *fraction == 0.0);
    }
);

struct Scratch {
    /// Four neighbours in a row, for each pixel.
    words: Vec<u32>,
    /// Each of the four rows of neighbours, filtered across.
    rows: [Vec<f64>; 4],
}

impl Scratch {
    fn new(width: usize) -> Self {
        Self { words: vec![0; width], rows: [(); 4].map(|()| vec![0.0; width]) }
    }
}

vectorized!(
    fn sample(source: &[u8], at: &Places, is_bicubic: bool, scratch: &mut Scratch, out: &mut [u8]) {
        let Scratch { words, rows } = scratch;
        let needed = match (at.is_whole_down, is_bicubic) {
            (true, _) => 1..2,
            (false, false) => 1..3,
            (false, true) => 0..4,
        };
        for row in needed {
            let source = &source[row * at.stride..];
            for (word, corner) in words.iter_mut().zip(&at.corners) {
                let bytes = source[*corner..*corner + 4].try_into();
                *word = u32::from_le_bytes(bytes.unwrap_or_default());
            }
            for ((value, word), along) in rows[row].iter_mut().zip(&*words).zip(&at.across) {
                let byte = |n: u32| f64::from((*word >> (8 * n)) as i32 & 0xff);
                let neighbours = [byte(0), byte(1), byte(2), byte(3)];
                *value = interpolate(neighbours, *along, at.is_whole_across, is_bicubic);
            }
        }
        let len = out.len();
        let ([a, b, c, d], down, is_inside) =
            (rows.each_ref().map(|row| &row[..len]), &at.down[..len], &at.is_inside[..len]);
        for x in 0..len {
            let value =
                interpolate([a[x], b[x], c[x], d[x]], down[x], at.is_whole_down, is_bicubic);
            let (drawn, background) = (byte_of(value), out[x]);
            out[x] = if is_inside[x] { drawn } else { background };
        }
    }
);

#[inline(always)]
fn interpolate([a, b, c, d]: [f64; 4], along: f64, is_whole: bool, is_bicubic: bool) -> f64 {
    if is_whole {
        b
    } else if is_bicubic {
        let (linear, square, cubic) = (c - a, 2.0 * (a - b) + c - d, b - a - c + d);
        b + along * (linear + along * (square + along * cubic))
    } else {
        b + (c - b) * along
    }
}

/// The whole part of `value`, held to a byte.
#[inline(always)]
fn byte_of(value: f64) -> u8 {
    ((value.floor() as f32).clamp(0.0, 255.0) + (1 << 23) as f32).to_bits() as u8
}
