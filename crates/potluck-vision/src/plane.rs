//! Rows of bytes, which never change once they are written.

use std::ops::Range;
use std::sync::Arc;

use potluck_core::{Error, Result};

use crate::blocks::{Block, LANES};

/// Memory of any owner, such as a Python object.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rectangle {
    pub x: Range<usize>,
    pub y: Range<usize>,
}

impl Rectangle {
    pub fn whole((width, height): (usize, usize)) -> Self {
        Self { x: 0..width, y: 0..height }
    }

    pub fn size(&self) -> (usize, usize) {
        (self.x.len(), self.y.len())
    }

    /// Where `part` of this rectangle lies in the image that this one lies in.
    pub fn locate(&self, part: &Self) -> Self {
        let moved = |by: usize, span: &Range<usize>| by + span.start..by + span.end;
        Self { x: moved(self.x.start, &part.x), y: moved(self.y.start, &part.y) }
    }
}

/// A view of at least one row of at least one byte.
#[derive(Clone)]
pub struct Plane {
    bytes: Bytes,
    start: usize,
    stride: usize,
    pub width: usize,
    pub height: usize,
}

impl Plane {
    pub(crate) fn over(bytes: Bytes, width: usize, height: usize) -> Result<Self> {
        let len = (*bytes).as_ref().len();
        if len == 0 || width.checked_mul(height) != Some(len) {
            return Err(Error::invalid(format!("{len} bytes are not {height} rows of {width}")));
        }
        Ok(Self { bytes, start: 0, stride: width, width, height })
    }

    /// All its rows are one in memory.
    pub fn filled(byte: u8, width: usize, height: usize) -> Self {
        Self { bytes: Arc::new(vec![byte; width]), start: 0, stride: 0, width, height }
    }

    /// The rows of one plane after the other.
    pub fn concatenated(planes: &[Self]) -> Vec<u8> {
        planes.iter().flat_map(Self::rows).collect::<Vec<_>>().concat()
    }

    pub(crate) fn crop(&self, part: &Rectangle) -> Self {
        let start = self.start + part.y.start * self.stride + part.x.start;
        Self { start, width: part.x.len(), height: part.y.len(), ..self.clone() }
    }

    /// The memory that this view keeps alive.
    pub(crate) fn held_bytes(&self) -> usize {
        (*self.bytes).as_ref().len()
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        let bytes = &(*self.bytes).as_ref()[self.start..];
        let (last, mut end) = (&bytes[bytes.len().saturating_sub(LANES)..], [0; 2 * LANES]);
        end[LANES - last.len()..LANES].copy_from_slice(last);
        View { bytes, stride: self.stride, width: self.width, end }
    }

    #[inline(always)]
    pub(crate) fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let view = self.view();
        (0..self.height).map(move |y| view.row(y))
    }
}

/// A plane whose owner has been asked for its bytes already, for use in a loop.
pub struct View<'a> {
    bytes: &'a [u8],
    stride: usize,
    width: usize,
    /// The last bytes, and then zeros for a block that runs past them.
    end: [u8; 2 * LANES],
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn row(&self, y: usize) -> &'a [u8] {
        &self.bytes[y * self.stride..][..self.width]
    }

    /// Asks the CPU to fetch the bytes at a place, which may lie outside the plane.
    #[inline(always)]
    #[allow(unsafe_code, unused_variables)]
    pub fn prefetch(&self, x: usize, y: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has this instruction, and it never faults, whatever the address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(
                self.bytes.as_ptr().wrapping_add(y * self.stride + x).cast(),
            );
        }
    }

    /// The block that starts at a place. Lanes outside the plane hold anything.
    #[inline(always)]
    pub fn block(&self, x: usize, y: usize) -> Block {
        let start = y * self.stride + x;
        let bytes = self.bytes.get(start..start + LANES).unwrap_or_else(|| {
            &self.end[LANES - self.bytes.len().saturating_sub(start)..][..LANES]
        });
        *bytemuck::from_bytes(bytes)
    }
}

/// Makes new planes from the blocks that lie at the same place in planes of one size.
#[inline(always)]
pub fn map_blocks<const IN: usize, const OUT: usize>(
    planes: [&Plane; IN],
    compute: impl Fn([Block; IN]) -> [Block; OUT],
) -> [Plane; OUT] {
    let (views, width, height) = (planes.map(Plane::view), planes[0].width, planes[0].height);
    let row_blocks = width.div_ceil(LANES);
    let mut outs = [(); OUT].map(|()| Vec::with_capacity(row_blocks * height));
    for y in 0..height {
        for x in (0..width).step_by(LANES) {
            let mut blocks = [Block::default(); IN];
            for (block, view) in blocks.iter_mut().zip(&views) {
                *block = view.block(x, y);
            }
            for (out, block) in outs.iter_mut().zip(compute(blocks)) {
                out.push(block);
            }
        }
    }
    outs.map(|blocks| Canvas::of_blocks(blocks, width).finish())
}

/// A plane that is being written. Its rows are whole blocks.
pub struct Canvas {
    blocks: Vec<Block>,
    row_blocks: usize,
    width: usize,
}

impl Canvas {
    pub fn new(width: usize, height: usize) -> Self {
        Self::of_blocks(bytemuck::zeroed_vec(width.div_ceil(LANES) * height), width)
    }

    pub fn of_blocks(blocks: Vec<Block>, width: usize) -> Self {
        Self { blocks, row_blocks: width.div_ceil(LANES), width }
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let width = self.width;
        self.blocks
            .chunks_exact_mut(self.row_blocks)
            .map(move |row| &mut row.as_flattened_mut()[..width])
    }

    /// Writes blocks one below the other, as far as there are rows. `x` is a multiple of a block.
    #[inline(always)]
    pub fn put_column(&mut self, x: usize, top: usize, column: &[Block]) {
        let rows = self.blocks[top * self.row_blocks..].chunks_exact_mut(self.row_blocks);
        for (row, block) in rows.zip(column) {
            row[x / LANES] = *block;
        }
    }

    pub fn finish(self) -> Plane {
        let (stride, height) = (self.row_blocks * LANES, self.blocks.len() / self.row_blocks);
        let bytes = Arc::new(self.blocks.into_flattened());
        Plane { bytes, start: 0, stride, width: self.width, height }
    }
}
