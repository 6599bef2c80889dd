//! An image whose pixels are worked out when they are needed, and only where they are needed.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use potluck_core::{Error, Result};

use crate::jpeg::Jpeg;
use crate::pixels::Pixels;
use crate::plane::{Plane, Rectangle};
use crate::resize::Resize;
use crate::turn::Turn;

/// At most this many steps are put off. After that the pixels are computed, which bounds the
/// recursion.
const MAX_STEPS: usize = 8;
/// A step is put off only while it keeps at most this many times its own bytes alive. Otherwise a
/// dataset that collects thumbnails would hold every photo.
const MAX_HELD: usize = 4;
/// Larger images are left to Pillow, which raises an error where Rust would abort for lack of memory.
const MAX_PIXELS: usize = 1 << 28;

/// The last files that were decoded, one bit each, set if several parts of the file were needed.
/// A recipe with several views then decodes the whole at once, instead of a part and then the whole.
static HAD_SEVERAL_VIEWS: AtomicU8 = AtomicU8::new(0);

/// An image is immutable, so its clones share their pixels.
#[derive(Clone)]
pub struct Image {
    size: (usize, usize),
    bands: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Clone)]
struct State {
    recipe: Recipe,
    /// How often pixels have been asked for.
    uses: u8,
    is_file: bool,
}

#[derive(Clone)]
enum Recipe {
    Ready(Pixels),
    Decode(Jpeg),
    After(Image, Step),
}

#[derive(Clone)]
enum Step {
    Crop(Rectangle),
    Resize(Resize),
    Turn(Turn),
    GrayToColor,
}

impl From<Pixels> for Image {
    fn from(pixels: Pixels) -> Self {
        Self::new(pixels.size(), pixels.bands(), Recipe::Ready(pixels))
    }
}

impl From<Vec<Plane>> for Image {
    fn from(planes: Vec<Plane>) -> Self {
        Pixels::Planar(planes).into()
    }
}

impl From<Jpeg> for Image {
    fn from(jpeg: Jpeg) -> Self {
        Self::new(jpeg.size(), jpeg.bands(), Recipe::Decode(jpeg))
    }
}

impl Image {
    fn new(size: (usize, usize), bands: usize, recipe: Recipe) -> Self {
        let is_file = matches!(recipe, Recipe::Decode(_));
        Self { size, bands, state: Arc::new(State { recipe, uses: 0, is_file }.into()) }
    }

    /// The lock is never held while pixels are worked out.
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn size(&self) -> (usize, usize) {
        self.size
    }

    pub fn bands(&self) -> usize {
        self.bands
    }

    /// The part must lie within the image, and not be empty.
    pub fn crop(&self, part: Rectangle) -> Result<Self> {
        self.check_within(&part)?;
        self.then(part.size(), self.bands, Step::Crop(part))
    }

    /// A crop that is put off however much it keeps alive. It is for a caller that takes another
    /// step at once, which then decides whether both are worked out.
    pub fn view(&self, part: Rectangle) -> Result<Self> {
        self.check_within(&part)?;
        Ok(Self::new(part.size(), self.bands, Recipe::After(self.clone(), Step::Crop(part))))
    }

    fn check_within(&self, part: &Rectangle) -> Result<()> {
        if part.x.end > self.size.0 || part.y.end > self.size.1 || !is_usable(part.size()) {
            return Err(Error::invalid(format!("{part:?} is empty or not within the image")));
        }
        Ok(())
    }

    pub fn resize(&self, resize: Resize) -> Result<Self> {
        let Resize { x, y, .. } = &resize;
        let between = if resize.goes_down_first { (x.from, y.to) } else { (x.to, y.from) };
        if (x.from, y.from) != self.size || !x.is_valid() || !y.is_valid() || !is_usable(between) {
            return Err(Error::invalid(format!("{resize:?} does not suit the image")));
        }
        self.then((x.to, y.to), self.bands, Step::Resize(resize))
    }

    pub fn turn(&self, turn: Turn) -> Result<Self> {
        self.then(turn.size_after(self.size), self.bands, Step::Turn(turn))
    }

    pub fn gray_to_color(&self) -> Result<Self> {
        self.then(self.size, 3, Step::GrayToColor)
    }

    fn then(&self, size: (usize, usize), bands: usize, step: Step) -> Result<Self> {
        if !is_usable(size) {
            return Err(Error::invalid(format!("an image of {size:?} is empty or too large")));
        }
        let is_view = matches!(step, Step::Crop(_));
        let image = Self::new(size, bands, Recipe::After(self.clone(), step));
        let (steps, held_bytes) = image.chain();
        if steps <= MAX_STEPS && held_bytes <= MAX_HELD * size.0 * size.1 * bands {
            return Ok(image);
        }
        let pixels = image.pixels()?;
        Ok(if is_view { pixels.copied() } else { pixels }.into())
    }

    /// How many steps are still to be done, and how many bytes they start from.
    fn chain(&self) -> (usize, usize) {
        match &self.state().recipe {
            Recipe::Ready(pixels) => (0, pixels.held_bytes()),
            Recipe::Decode(jpeg) => (0, jpeg.held_bytes()),
            Recipe::After(source, _) => {
                let (steps, held_bytes) = source.chain();
                (steps + 1, held_bytes)
            }
        }
    }

    pub fn pixels(&self) -> Result<Pixels> {
        self.part(&Rectangle::whole(self.size))
    }

    pub fn planes(&self) -> Result<Vec<Plane>> {
        let planes = self.pixels()?.into_planes();
        self.state().recipe = Recipe::Ready(Pixels::Planar(planes.clone()));
        Ok(planes)
    }

    /// The first part that is asked for is worked out alone. For a second, the whole is, and kept.
    fn part(&self, part: &Rectangle) -> Result<Pixels> {
        let State { recipe, uses, is_file } = {
            let mut state = self.state();
            state.uses = state.uses.saturating_add(1);
            state.clone()
        };
        let mut is_used_again = uses > 1;
        if is_file && uses <= 2 {
            let history = HAD_SEVERAL_VIEWS.load(Ordering::Relaxed);
            is_used_again |= history.count_ones() > u8::BITS / 2;
            let history = if uses == 1 { history << 1 } else { history | 1 };
            HAD_SEVERAL_VIEWS.store(history, Ordering::Relaxed);
        }
        let whole = Rectangle::whole(self.size);
        if matches!(recipe, Recipe::Ready(_)) || !(is_used_again || *part == whole) {
            return recipe.part(part);
        }
        let pixels = recipe.part(&whole)?;
        self.state().recipe = Recipe::Ready(pixels.clone());
        Ok(pixels.crop(part))
    }
}

impl Recipe {
    fn part(&self, part: &Rectangle) -> Result<Pixels> {
        match self {
            Self::Ready(pixels) => Ok(pixels.crop(part)),
            Self::Decode(jpeg) => jpeg.decode(part),
            Self::After(source, Step::Crop(crop)) => source.part(&crop.locate(part)),
            Self::After(source, Step::Resize(resize)) => resize.apply(part, |it| source.part(it)),
            Self::After(source, Step::Turn(turn)) => {
                Ok(turn.apply(source.part(&turn.origin(part, source.size))?))
            }
            Self::After(source, Step::GrayToColor) => {
                Ok(Pixels::Planar(vec![source.part(part)?.into_planes().swap_remove(0); 3]))
            }
        }
    }
}

fn is_usable((width, height): (usize, usize)) -> bool {
    (1..=MAX_PIXELS).contains(&width.saturating_mul(height))
}
