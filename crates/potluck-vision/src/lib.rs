//! The native steps of `potluck.vision`, on RGB images with one byte for each channel.
//!
//! However many crops and flips a transform has around its resize, they come down to one [`Job`].
//! Only the pixels that reach the output are computed.

mod resize;
mod write;

use potluck_core::{Error, Result};

pub use resize::Filter;
pub use write::Format;

/// Neither an output nor the image between two passes may have more pixels.
const MAX_PIXELS: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rectangle {
    pub left: u32,
    pub top: u32,
    pub width: u32,
    pub height: u32,
}

impl Rectangle {
    fn is_within(self, width: u32, height: u32) -> bool {
        let fits = |start: u32, len: u32, all| {
            len > 0 && start.checked_add(len).is_some_and(|end| end <= all)
        };
        fits(self.left, self.width, width) && fits(self.top, self.height, height)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    /// Row by row, without padding.
    pub bytes: &'a [u8],
    pub width: u32,
    pub height: u32,
}

/// The steps, in the order of the fields.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub crop: Rectangle,
    /// The width and height that the crop is resized to.
    pub size: (u32, u32),
    pub filter: Filter,
    /// The part of the resized crop that is kept.
    pub window: Rectangle,
    pub flips_horizontally: bool,
    pub flips_vertically: bool,
    pub format: Format,
}

/// Keeps its working memory from one image to the next.
#[derive(Default)]
pub struct Renderer {
    resizer: resize::Resizer,
}

impl Job {
    pub fn output_bytes(&self) -> Result<usize> {
        let Rectangle { width, height, .. } = self.window;
        if u64::from(width) * u64::from(height.max(self.crop.height)) > MAX_PIXELS {
            return Err(Error::invalid(format!("an image of {width} by {height} is too large")));
        }
        Ok(width as usize * height as usize * self.format.pixel_bytes())
    }
}

impl Renderer {
    /// `output` has [`Job::output_bytes`] bytes, and is aligned for its numbers.
    pub fn render(&mut self, image: Image, job: &Job, output: &mut [u8]) -> Result<()> {
        let pixels = u64::from(image.width) * u64::from(image.height);
        let fits = pixels.checked_mul(3) == Some(image.bytes.len() as u64)
            && job.crop.is_within(image.width, image.height)
            && job.window.is_within(job.size.0, job.size.1)
            && output.len() == job.output_bytes()?;
        if !fits {
            return Err(Error::invalid(format!("{job:?} does not fit its image")));
        }
        let (resized, window) = self.resizer.window_of(image, job)?;
        write::write(resized, window, job, output)
    }
}
