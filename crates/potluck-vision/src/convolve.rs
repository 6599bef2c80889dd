//! Pillow's filters of 3 by 3 pixels, on which its sharpening rests.

use crate::blocks::{byte_of, vectorized};
use crate::plane::{Canvas, Plane};

vectorized!(
    /// The kernel's first row weighs the row below. The outermost pixels stay as they are.
    pub fn three_by_three(plane: &Plane, kernel: [f32; 9], offset: f32) -> Plane {
        let (view, mut canvas) = (plane.view(), Canvas::new(plane.width, plane.height));
        let inner = plane.width.saturating_sub(2);
        let mut sums = vec![0.0; inner];
        for (y, out) in canvas.rows().enumerate() {
            out.copy_from_slice(view.row(y));
            if y == 0 || y + 1 == plane.height || inner == 0 {
                continue;
            }
            sums.fill(offset + 0.5);
            for (row, [a, b, c]) in [y + 1, y, y - 1].into_iter().zip(kernel.as_chunks().0) {
                let row = view.row(row);
                let neighbours = row.iter().zip(&row[1..]).zip(&row[2..]);
                for (sum, ((left, middle), right)) in sums.iter_mut().zip(neighbours) {
                    *sum += f32::from(*left) * a + f32::from(*middle) * b + f32::from(*right) * c;
                }
            }
            for (byte, sum) in out[1..].iter_mut().zip(&sums) {
                *byte = byte_of(*sum);
            }
        }
        canvas.finish()
    }
);
