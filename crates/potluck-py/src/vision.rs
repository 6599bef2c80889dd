//! The native steps of `potluck.vision`.

use std::cell::RefCell;

use numpy::{PyReadonlyArray3, PyUntypedArrayMethods};
use potluck_core::Error;
use potluck_shm::BufferPool;
use potluck_vision::{Filter, Format, Image, Job, Rectangle, Renderer};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::memory::Memory;

/// A worker frees a whole batch of images at once. The allocator would give that memory back to
/// the kernel, and faulting it in again costs more than resizing. So this many are kept, if small.
const KEPT_OUTPUTS: usize = 512;
const MAX_KEPT_BYTES: usize = 4 << 20;

thread_local! {
    static RENDERER: RefCell<Renderer> = RefCell::default();
    static OUTPUTS: BufferPool = BufferPool::default();
}

/// `ImageJob` in `_messages.py`.
#[derive(FromPyObject)]
pub struct ImageJob {
    crop: [u32; 4],
    size: (u32, u32),
    is_bicubic: bool,
    goes_across_first: bool,
    window: [u32; 4],
    flips: (bool, bool),
    is_planar: bool,
    affine: Option<([f32; 3], [f32; 3])>,
}

impl From<ImageJob> for Job {
    fn from(
        ImageJob { crop, size, is_bicubic, goes_across_first, window, flips, is_planar, affine }: ImageJob,
    ) -> Self {
        let rectangle =
            |[left, top, width, height]: [u32; 4]| Rectangle { left, top, width, height };
        Self {
            crop: rectangle(crop),
            size,
            filter: if is_bicubic {
                Filter::Bicubic { goes_across_first }
            } else {
                Filter::Bilinear
            },
            window: rectangle(window),
            flips_horizontally: flips.0,
            flips_vertically: flips.1,
            format: match affine {
                Some((scale, offset)) => Format::FloatPlanes { scale, offset },
                None if is_planar => Format::Planes,
                None => Format::Pixels,
            },
        }
    }
}

#[pyfunction]
pub fn render_image(
    py: Python<'_>,
    pixels: PyReadonlyArray3<u8>,
    job: ImageJob,
) -> PyResult<Memory> {
    let side = |axis: usize| u32::try_from(pixels.shape()[axis]).unwrap_or_default();
    if !pixels.is_c_contiguous() {
        return Err(Error::invalid("the pixels are not in rows")).or_raise();
    }
    let (image, job) =
        (Image { bytes: pixels.as_slice()?, width: side(1), height: side(0) }, Job::from(job));
    let render = || {
        let len = job.output_bytes()?;
        let pool =
            if len <= MAX_KEPT_BYTES { OUTPUTS.with(Clone::clone) } else { BufferPool::default() };
        pool.keep_at_least(KEPT_OUTPUTS);
        let mut output = pool.take(len)?;
        RENDERER.with_borrow_mut(|renderer| renderer.render(image, &job, output.bytes_mut()))?;
        Ok::<_, Error>(output.into())
    };
    py.detach(render).or_raise()
}
