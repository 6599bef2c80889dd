//! Runs a one-dimensional filter down or across an image.
//!
//! The filter sees a line of blocks, and so works on 32 columns or rows at once. For rows the image
//! is transposed on the way in and out, one band of 32 rows at a time, which stays in the cache.
//! That also takes packed pixels apart at no cost.

use crate::blocks::{Block, LANES, vectorized};
use crate::pixels::Pixels;
use crate::plane::{Canvas, Plane};

/// Fills its second line from its first.
pub type Filter<'a> = &'a mut dyn FnMut(&[Block], &mut [Block]);

/// Filters each column into one of `height` pixels.
pub fn down(pixels: &Pixels, height: usize, filter: Filter) -> Pixels {
    pixels.map(|plane| down_plane(plane, height, filter))
}

/// Filters each row into one of `width` pixels.
pub fn across(pixels: &Pixels, width: usize, filter: Filter) -> Pixels {
    Pixels::Planar(match pixels {
        Pixels::Packed(plane) => across_plane(plane, 3, width, filter),
        Pixels::Planar(planes) => {
            planes.iter().flat_map(|plane| across_plane(plane, 1, width, filter)).collect()
        }
    })
}

vectorized!(
    fn down_plane(plane: &Plane, height: usize, filter: Filter) -> Plane {
        let (view, mut canvas) = (plane.view(), Canvas::new(plane.width, height));
        let mut line = vec![Block::default(); plane.height];
        let mut filtered = vec![Block::default(); height];
        for x in (0..plane.width).step_by(LANES) {
            for (y, block) in line.iter_mut().enumerate() {
                *block = view.block(x, y);
            }
            filter(&line, &mut filtered);
            canvas.put_column(x, 0, &filtered);
        }
        canvas.finish()
    }
);

vectorized!(
    fn across_plane(plane: &Plane, bands: usize, width: usize, filter: Filter) -> Vec<Plane> {
        let squares = |len: usize| vec![[Block::default(); LANES]; len.div_ceil(LANES)];
        let (mut columns, mut filtered) = (squares(plane.width), squares(width));
        let mut line = vec![Block::default(); plane.width / bands];
        let mut canvases: Vec<_> = (0..bands).map(|_| Canvas::new(width, plane.height)).collect();
        let (view, mut square) = (plane.view(), [Block::default(); LANES]);
        for top in (0..plane.height).step_by(LANES) {
            for (x, columns) in (0..).step_by(LANES).zip(&mut columns) {
                for (y, block) in (top..plane.height).zip(&mut square) {
                    *block = view.block(x, y);
                    // Stored pixels are not in the CPU's cache, and it cannot prefetch so many rows
                    // at once by itself.
                    view.prefetch(x, y + LANES);
                }
                blocks::transpose(&square, columns);
            }
            for (band, canvas) in canvases.iter_mut().enumerate() {
                for (block, pixel) in
                    line.iter_mut().zip(columns.as_flattened().chunks_exact(bands))
                {
                    *block = pixel[band];
                }
                filter(&line, &mut filtered.as_flattened_mut()[..width]);
                for (x, columns) in (0..).step_by(LANES).zip(&filtered) {
                    blocks::transpose(columns, &mut square);
                    canvas.put_column(x, top, &square);
                }
            }
        }
        canvases.into_iter().map(Canvas::finish).collect()
    }
);
