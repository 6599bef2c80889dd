//! Decoded pixels, in either of two layouts.

use potluck_core::Result;

use crate::blocks::vectorized;
use crate::plane::{Bytes, Canvas, Plane, Rectangle};

#[derive(Clone)]
pub enum Pixels {
    /// Three bytes for each pixel, as decoders write them.
    Packed(Plane),
    /// One or three planes, on which every lane of a vector does the same work.
    Planar(Vec<Plane>),
}

impl Pixels {
    /// Views one or three bytes for each pixel, which lie together or else in planes.
    pub fn over(bytes: Bytes, (width, height): (usize, usize), is_planar: bool) -> Result<Self> {
        if width.checked_mul(height) == Some((*bytes).as_ref().len()) {
            return Ok(Self::Planar(vec![Plane::over(bytes, width, height)?]));
        }
        if !is_planar {
            return Ok(Self::Packed(Plane::over(bytes, width.saturating_mul(3), height)?));
        }
        let all = Plane::over(bytes, width, height.saturating_mul(3))?;
        let plane = |band| Rectangle { x: 0..width, y: band * height..(band + 1) * height };
        Ok(Self::Planar((0..3).map(|band| all.crop(&plane(band))).collect()))
    }

    pub fn size(&self) -> (usize, usize) {
        match self {
            Self::Packed(plane) => (plane.width / 3, plane.height),
            Self::Planar(planes) => (planes[0].width, planes[0].height),
        }
    }

    pub fn bands(&self) -> usize {
        match self {
            Self::Packed(_) => 3,
            Self::Planar(planes) => planes.len(),
        }
    }

    pub(crate) fn held_bytes(&self) -> usize {
        match self {
            Self::Packed(plane) => plane.held_bytes(),
            Self::Planar(planes) => planes.len() * planes[0].held_bytes(),
        }
    }

    pub(crate) fn crop(&self, part: &Rectangle) -> Self {
        match self {
            Self::Packed(plane) => {
                let x = 3 * part.x.start..3 * part.x.end;
                Self::Packed(plane.crop(&Rectangle { x, y: part.y.clone() }))
            }
            Self::Planar(planes) => Self::Planar(planes.iter().map(|it| it.crop(part)).collect()),
        }
    }

    /// Applies a step that treats all columns of bytes alike.
    pub(crate) fn map(&self, mut step: impl FnMut(&Plane) -> Plane) -> Self {
        match self {
            Self::Packed(plane) => Self::Packed(step(plane)),
            Self::Planar(planes) => Self::Planar(planes.iter().map(step).collect()),
        }
    }

    /// A copy that keeps nothing else alive.
    pub(crate) fn copied(&self) -> Self {
        self.map(|plane| {
            let mut copy = Canvas::new(plane.width, plane.height);
            copy.rows().zip(plane.rows()).for_each(|(into, row)| into.copy_from_slice(row));
            copy.finish()
        })
    }

    pub fn into_planes(self) -> Vec<Plane> {
        match self {
            Self::Packed(plane) => unpack(&plane),
            Self::Planar(planes) => planes,
        }
    }

    /// Writes the pixels one after the other, as Pillow's `tobytes` does.
    pub fn pack(&self, into: &mut [u8]) {
        let plane = match self {
            Self::Planar(planes) if planes.len() == 3 => return pack(planes, into),
            Self::Planar(planes) => &planes[0],
            Self::Packed(plane) => plane,
        };
        for (into, row) in into.chunks_exact_mut(plane.width).zip(plane.rows()) {
            into.copy_from_slice(row);
        }
    }
}

vectorized!(
    fn unpack(packed: &Plane) -> Vec<Plane> {
        let [mut a, mut b, mut c] = [(); 3].map(|()| Canvas::new(packed.width / 3, packed.height));
        for (((a, b), c), row) in a.rows().zip(b.rows()).zip(c.rows()).zip(packed.rows()) {
            for (((a, b), c), pixel) in a.iter_mut().zip(b).zip(c).zip(row.as_chunks::<3>().0) {
                [*a, *b, *c] = [pixel[0], pixel[1], pixel[2]];
            }
        }
        vec![a.finish(), b.finish(), c.finish()]
    }
);

vectorized!(
    fn pack(planes: &[Plane], packed: &mut [u8]) {
        let rows = planes[0].rows().zip(planes[1].rows()).zip(planes[2].rows());
        for (((a, b), c), into) in rows.zip(packed.chunks_exact_mut(3 * planes[0].width)) {
            for (((a, b), c), pixel) in a.iter().zip(b).zip(c).zip(into.as_chunks_mut::<3>().0) {
                (pixel[0], pixel[1], pixel[2]) = (*a, *b, *c);
            }
        }
    }
);
