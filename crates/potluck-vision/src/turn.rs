//! Flips and quarter turns, which Pillow calls `transpose`.

use std::ops::Range;

use crate::blocks::{Block, LANES, vectorized};
use crate::pixels::Pixels;
use crate::plane::{Canvas, Plane, Rectangle};

/// The flips come first, and then rows become columns.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub flips_across: bool,
    pub flips_down: bool,
    pub transposes: bool,
}

impl Turn {
    pub(crate) fn size_after(self, (width, height): (usize, usize)) -> (usize, usize) {
        if self.transposes { (height, width) } else { (width, height) }
    }

    /// Where `part` of the result lies in a source of this size.
    pub(crate) fn origin(self, part: &Rectangle, (width, height): (usize, usize)) -> Rectangle {
        let (x, y) = if self.transposes { (&part.y, &part.x) } else { (&part.x, &part.y) };
        let span = |span: &Range<usize>, side: usize, is_flipped: bool| {
            if is_flipped { side - span.end..side - span.start } else { span.clone() }
        };
        Rectangle { x: span(x, width, self.flips_across), y: span(y, height, self.flips_down) }
    }

    pub(crate) fn apply(self, pixels: Pixels) -> Pixels {
        Pixels::Planar(pixels.into_planes()).map(|plane| {
            let flipped = flip(plane, self.flips_across, self.flips_down);
            if self.transposes { transpose(&flipped) } else { flipped }
        })
    }
}

vectorized!(
    fn flip(plane: &Plane, across: bool, down: bool) -> Plane {
        let (view, mut canvas) = (plane.view(), Canvas::new(plane.width, plane.height));
        for (y, out) in canvas.rows().enumerate() {
            let row = view.row(if down { plane.height - 1 - y } else { y });
            if across {
                out.iter_mut().zip(row.iter().rev()).for_each(|(out, byte)| *out = *byte);
            } else {
                out.copy_from_slice(row);
            }
        }
        canvas.finish()
    }
);

vectorized!(
    fn transpose(plane: &Plane) -> Plane {
        let (view, mut canvas) = (plane.view(), Canvas::new(plane.height, plane.width));
        let [mut rows, mut columns] = [[Block::default(); LANES]; 2];
        for top in (0..plane.height).step_by(LANES) {
            for left in (0..plane.width).step_by(LANES) {
                for (y, row) in (top..).zip(&mut rows) {
                    *row = view.block(left, y);
                }
                blocks::transpose(&rows, &mut columns);
                canvas.put_column(top, left, &columns);
            }
        }
        canvas.finish()
    }
);
