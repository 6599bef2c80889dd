//! Pillow's filters of 3 by 3 pixels, on which its sharpening rests.

use crate::blocks::{LANES, each_lane, vectorized};
use crate::plane::{Canvas, Plane};

vectorized!(
    /// The kernel's first row weighs the row below. The outermost pixels stay as they are. All the
    /// numbers must be less than 100,000.
    pub fn three_by_three(plane: &Plane, kernel: [f32; 9], offset: f32) -> Plane {
        let (view, mut canvas) = (plane.view(), Canvas::new(plane.width, plane.height));
        let inner = plane.width.saturating_sub(2);
        let mut filtered = vec![[0; LANES]; inner.div_ceil(LANES)];
        for (y, out) in canvas.rows().enumerate() {
            out.copy_from_slice(view.row(y));
            if y == 0 || y + 1 == plane.height {
                continue;
            }
            for (x, block) in (0..).step_by(LANES).zip(&mut filtered) {
                let mut sums = [offset + 0.5; LANES];
                for (y, [a, b, c]) in [y + 1, y, y - 1].into_iter().zip(kernel.as_chunks().0) {
                    let floats = |x| blocks::floats(view.block(x, y));
                    let (left, middle, right) = (floats(x), floats(x + 1), floats(x + 2));
                    sums =
                        each_lane(|at| sums[at] + (left[at] * a + middle[at] * b + right[at] * c));
                }
                *block = blocks::whole_bytes(sums);
            }
            out[1..][..inner].copy_from_slice(&filtered.as_flattened()[..inner]);
        }
        canvas.finish()
    }
);
