//! Reads the Huffman codes of a scan for libjpeg, which does all the rest.
//!
//! Codes must be read for the blocks beside and above a crop too, and libjpeg spends most of its
//! time on that. Here one lookup gives two coefficients, or passes several that are not wanted.
//! This only reads a sound scan. It gives up at anything else, and
//! libjpeg then makes of the damage what it would for Pillow.

use std::ops::Range;
use std::rc::Rc;

use super::codes::{Code, END_OF_BLOCK, Leap, Symbol};
use super::markers::{Frame, Scan};

pub type Coefficients = [i16; 64];

/// For a shorter scan, making the lookup tables takes more time than they save.
const LEAST_BYTES: usize = 12 << 10;
/// Where each coefficient of the zigzag order lies in its block.
const PLACES: [u8; 64] = {
    let (mut places, mut count, mut step) = ([0; 64], 0, 0);
    while step < 15 * 8 {
        let (diagonal, along) = (step / 8, step % 8);
        if along <= diagonal && diagonal - along < 8 {
            let (row, column) = (along, diagonal - along);
            places[count] = if diagonal % 2 == 1 { 8 * row + column } else { 8 * column + row };
            count += 1;
        }
        step += 1;
    }
    places
};

/// A place in a scan's bits.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The next bits, from the top.
    bits: u64,
    /// How many of them lie before `next_byte`.
    count: u32,
    next_byte: usize,
}

impl Cursor {
    /// Afterwards it has at least 56 bits, and a symbol takes at most 31.
    #[inline(always)]
    fn refill(&mut self, data: &[u8]) -> Option<()> {
        let word = data.get(self.next_byte..self.next_byte + 8)?.try_into().ok()?;
        self.bits |= u64::from_be_bytes(word) >> self.count;
        self.next_byte += (63 - self.count as usize) / 8;
        self.count |= 56;
        Some(())
    }

    #[inline(always)]
    fn pass(&mut self, bits: u8) {
        self.bits <<= bits;
        self.count -= u32::from(bits);
    }

    #[inline(always)]
    fn value(&mut self, symbol: Symbol) -> i16 {
        let value = symbol.value(self.bits);
        self.pass(symbol.bits);
        value
    }
}

struct Component {
    dc: Rc<Code>,
    ac: Rc<Code>,
    blocks: usize,
    last_dc: i16,
}

/// Reads a scan unit by unit. A unit has the blocks of all components that cover the same pixels.
pub struct Reader {
    /// The scan without the zeros that follow each 0xff, and with padding for the last refill.
    data: Vec<u8>,
    data_bits: usize,
    cursor: Cursor,
    components: Vec<Component>,
    column: usize,
    columns: usize,
    wanted_columns: Range<usize>,
    pub has_given_up: bool,
}

impl Reader {
    /// `wanted` are the columns of pixels that libjpeg will work out.
    pub fn new(file: &[u8], frame: &Frame, scan: &Scan, wanted: &Range<usize>) -> Option<Self> {
        if scan.data.len() < LEAST_BYTES {
            return None;
        }
        let (across, down) = frame.subsampling;
        let mut components = Vec::new();
        for [dc, ac] in &scan.tables {
            let (dc, ac) =
                (Code::of(&file[dc.clone()], false)?, Code::of(&file[ac.clone()], true)?);
            let blocks = if components.is_empty() { across * down } else { 1 };
            components.push(Component { dc, ac, blocks, last_dc: 0 });
        }
        let (stuffed, mut start) = (&file[scan.data.clone()], 0);
        let mut data = Vec::with_capacity(stuffed.len() + 16);
        for at in memchr::memchr_iter(0xff, stuffed) {
            data.extend_from_slice(stuffed.get(start..=at)?);
            start = at + 2;
        }
        data.extend_from_slice(stuffed.get(start..)?);
        let (data_bits, unit) = (8 * data.len(), 8 * across);
        data.extend([0; 16]);
        Some(Self {
            data,
            data_bits,
            cursor: Cursor::default(),
            components,
            column: 0,
            columns: frame.size.0.div_ceil(unit),
            wanted_columns: wanted.start / unit..wanted.end.div_ceil(unit),
            has_given_up: false,
        })
    }

    pub fn blocks_in_unit(&self) -> usize {
        self.components.iter().map(|component| component.blocks).sum()
    }

    /// Fills `blocks`, which hold zeros. With none, the unit is passed over.
    pub fn read_unit(&mut self, blocks: &mut [&mut Coefficients]) {
        let is_wanted = self.wanted_columns.contains(&self.column);
        self.column = if self.column + 1 == self.columns { 0 } else { self.column + 1 };
        self.has_given_up = self.has_given_up
            || !read_unit(self, if is_wanted { blocks } else { &mut [] }).is_some_and(|()| {
                8 * self.cursor.next_byte - self.cursor.count as usize <= self.data_bits
            });
    }
}

crate::blocks::vectorized!(
    fn read_unit(reader: &mut Reader, blocks: &mut [&mut Coefficients]) -> Option<()> {
        let (data, mut cursor, mut blocks) = (&reader.data[..], reader.cursor, blocks.iter_mut());
        for Component { dc, ac, blocks: count, last_dc } in &mut reader.components {
            for _ in 0..*count {
                cursor.refill(data)?;
                *last_dc = last_dc.wrapping_add(cursor.value(dc.symbol(cursor.bits)?));
                let end = match blocks.next() {
                    Some(block) => {
                        block[0] = *last_dc;
                        read_block(data, &mut cursor, ac, block)?
                    }
                    None => pass_block(data, &mut cursor, ac)?,
                };
                // A run of zeros must not go past the last coefficient.
                if (64..END_OF_BLOCK.into()).contains(&end) {
                    return None;
                }
            }
        }
        reader.cursor = cursor;
        Some(())
    }
);

/// Returns the place at which the block ends.
#[inline(always)]
fn read_block(
    data: &[u8],
    cursor: &mut Cursor,
    code: &Code,
    block: &mut Coefficients,
) -> Option<usize> {
    let mut place = 0;
    while place < 63 {
        // At least 25 bits are left, so the lookup need not wait for the refill.
        let pair = code.pair(cursor.bits);
        cursor.refill(data)?;
        if place + usize::from(pair.advances[1]) < 63 {
            for (advance, value) in pair.advances.into_iter().zip(pair.values) {
                block[usize::from(PLACES[(place + usize::from(advance)) % 64] % 64)] = value;
            }
            cursor.pass(pair.bits);
            place += usize::from(pair.advance);
            continue;
        }
        let symbol = code.symbol(cursor.bits)?;
        let value = cursor.value(symbol);
        place += usize::from(symbol.advance);
        let Some(at) = PLACES.get(place) else { break };
        block[usize::from(at % 64)] = value;
    }
    Some(place)
}

#[inline(always)]
fn pass_block(data: &[u8], cursor: &mut Cursor, code: &Code) -> Option<usize> {
    let mut place = 0;
    while place < 63 {
        let Leap { mut bits, mut advance, advance_before_last } = code.leap(cursor.bits);
        if place + usize::from(advance_before_last) >= 63 {
            Symbol { bits, advance, .. } = code.symbol(cursor.bits)?;
        }
        cursor.refill(data)?;
        cursor.pass(bits);
        place += usize::from(advance);
    }
    Some(place)
}
