//! Resizing as Pillow does it: with antialiasing, in two passes, and in bytes between the two.

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions};
use potluck_core::{Error, Result};

use crate::{Image, Job, Rectangle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    /// It overshoots at sharp edges and is clipped between the passes, so their order matters.
    Bicubic {
        goes_across_first: bool,
    },
}

/// A span of the source, in pixels: where it starts, and how long it is.
type Span = (f64, f64);

#[derive(Default)]
pub struct Resizer {
    inner: fast_image_resize::Resizer,
    narrowed: Vec<u8>,
    resized: Vec<u8>,
}

impl Resizer {
    /// An image that holds the job's window, and where it does.
    pub fn window_of<'a>(
        &'a mut self,
        image: Image<'a>,
        job: &Job,
    ) -> Result<(Image<'a>, Rectangle)> {
        let Job { crop, size, window, filter, .. } = *job;
        if size == (crop.width, crop.height) {
            let (left, top) = (crop.left + window.left, crop.top + window.top);
            return Ok((image, Rectangle { left, top, ..window }));
        }
        let across = span(window.left, window.width, crop.width, size.0);
        let (top, tall) = span(window.top, window.height, crop.height, size.1);
        let (width, height) = (window.width, window.height);
        let mut pass = Pass { resizer: &mut self.inner, filter };
        if filter != (Filter::Bicubic { goes_across_first: true }) {
            // Left to itself the library goes down first, which is faster.
            let resized =
                pass.run(image, crop, [across, (top, tall)], (width, height), &mut self.resized)?;
            return Ok((resized, whole(resized)));
        }
        // The second pass reads this far above and below the window.
        let reach = 2.0 * (tall / f64::from(window.height)).max(1.0) + 1.0;
        let first = (top - reach).max(0.0) as u32;
        let rows = ((top + tall + reach).ceil() as u32).min(crop.height) - first;
        let band = Rectangle { top: crop.top + first, height: rows, ..crop };
        let narrowed =
            pass.run(image, band, [across, (0.0, rows.into())], (width, rows), &mut self.narrowed)?;
        let spans = [(0.0, width.into()), (top - f64::from(first), tall)];
        let resized =
            pass.run(narrowed, whole(narrowed), spans, (width, height), &mut self.resized)?;
        Ok((resized, whole(resized)))
    }
}

/// Where `len` pixels from `start` come from, once `source` pixels have become `target`.
fn span(start: u32, len: u32, source: u32, target: u32) -> Span {
    let scale = f64::from(source) / f64::from(target);
    (f64::from(start) * scale, f64::from(len) * scale)
}

fn whole(image: Image) -> Rectangle {
    Rectangle { left: 0, top: 0, width: image.width, height: image.height }
}

struct Pass<'a> {
    resizer: &'a mut fast_image_resize::Resizer,
    filter: Filter,
}

impl Pass<'_> {
    /// Resizes the `spans` of `part`. The filter reads around the spans, but not outside the part.
    fn run<'a>(
        &mut self,
        image: Image,
        part: Rectangle,
        [(left, wide), (top, tall)]: [Span; 2],
        (width, height): (u32, u32),
        memory: &'a mut Vec<u8>,
    ) -> Result<Image<'a>> {
        let len = width as usize * height as usize * 3;
        memory.try_reserve(len.saturating_sub(memory.len())).map_err(failed)?;
        memory.resize(len.max(memory.len()), 0);
        let source = TypedImageRef::<U8x3>::from_buffer(image.width, image.height, image.bytes)
            .map_err(failed)?;
        let source = TypedCroppedImage::new(source, part.left, part.top, part.width, part.height)
            .map_err(failed)?;
        let mut target =
            TypedImage::from_buffer(width, height, &mut memory[..len]).map_err(failed)?;
        let filter = match self.filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic { .. } => FilterType::CatmullRom,
        };
        // Rounding may take the end of a span past the edge, which would be refused.
        let inside = |start: f64, len: f64, edge: u32| match start + len > f64::from(edge) {
            true => (f64::from(edge) - start) * (1.0 - 1e-12),
            false => len,
        };
        let options =
            ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        let options =
            options.crop(left, top, inside(left, wide, part.width), inside(top, tall, part.height));
        self.resizer.resize_typed(&source, &mut target, &options).map_err(failed)?;
        Ok(Image { bytes: &memory[..len], width, height })
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("an image could not be resized: {cause}"))
}
