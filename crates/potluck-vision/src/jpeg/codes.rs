//! Lookup tables for one Huffman code of a JPEG file.

use std::cell::RefCell;
use std::rc::Rc;

/// Codes of up to this many bits are found with one lookup.
const LOOKUP_BITS: u32 = 11;
/// What the code for the end of a block adds to the place within the block.
pub const END_OF_BLOCK: u8 = 128;
/// Most files have one of a few sets of tables.
const KEPT_CODES: usize = 8;

/// What a code says. The bits of a value follow it.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
pub struct Symbol {
    /// The length of the code and the value together, or zero for no code.
    pub bits: u8,
    /// How many coefficients it moves on by.
    pub advance: u8,
    code_bits: u8,
    value_bits: u8,
}

impl Symbol {
    /// `bits` start with the code. A value's first bit is clear if it is negative, and the others
    /// are then inverted.
    #[inline(always)]
    pub fn value(self, bits: u64) -> i16 {
        let bits = bits << self.code_bits;
        let sign = !((bits as i64) >> 63) as u64;
        let magnitude = ((bits ^ sign) >> 1) >> (63 - self.value_bits);
        (magnitude ^ sign).wrapping_sub(sign) as i16
    }
}

/// Up to two coefficients, and perhaps the end of their block. A single one is given twice.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Pair {
    pub bits: u8,
    pub advance: u8,
    /// Where the values go. They are past any block if the lookup does not hold a whole symbol.
    pub advances: [u8; 2],
    pub values: [i16; 2],
}

/// Some symbols in a row, for a reader that wants none of their values.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct Leap {
    pub bits: u8,
    pub advance: u8,
    /// The advance of all but the last. If that fills the block, the last is no symbol of it.
    /// It is past any block if the lookup does not hold a whole code.
    pub advance_before_last: u8,
}

pub struct Code {
    table: Vec<u8>,
    is_ac: bool,
    symbols: [Symbol; 1 << LOOKUP_BITS],
    pairs: [Pair; 1 << LOOKUP_BITS],
    leaps: [Leap; 1 << LOOKUP_BITS],
    /// For each longer code, the first 16-bit pattern past it.
    long: Vec<(u32, Symbol)>,
}

thread_local! {
    static CODES: RefCell<Vec<Rc<Code>>> = RefCell::default();
}

impl Code {
    /// `table` has the number of codes of each length, and then their symbols.
    pub fn of(table: &[u8], is_ac: bool) -> Option<Rc<Self>> {
        CODES.with_borrow_mut(|codes| {
            let place = codes.iter().position(|code| code.is_ac == is_ac && code.table == table);
            let code = place.map(|at| codes.remove(at)).or_else(|| Self::new(table, is_ac))?;
            codes.truncate(KEPT_CODES - 1);
            codes.insert(0, code.clone());
            Some(code)
        })
    }

    fn new(table: &[u8], is_ac: bool) -> Option<Rc<Self>> {
        let (counts, bytes) = table.split_at_checked(16)?;
        let lengths =
            (1..).zip(counts).flat_map(|(bits, n)| std::iter::repeat_n(bits, (*n).into()));
        let (mut symbols, mut long) = ([Symbol::default(); 1 << LOOKUP_BITS], Vec::new());
        let mut pattern = 0_u32;
        for (code_bits, byte) in lengths.zip(bytes) {
            let (zeros, value_bits) = (byte >> 4, byte & 0xf);
            let advance = if value_bits == 0 && zeros < 15 { END_OF_BLOCK } else { zeros + 1 };
            let symbol = Symbol { bits: code_bits + value_bits, advance, code_bits, value_bits };
            let start = pattern;
            pattern += 1 << (16 - code_bits);
            if u32::from(code_bits) <= LOOKUP_BITS {
                let index = |pattern: u32| (pattern >> (16 - LOOKUP_BITS)) as usize;
                symbols.get_mut(index(start)..index(pattern))?.fill(symbol);
            } else {
                long.push((pattern, symbol));
            }
        }
        let no_pair = Pair { bits: 0, advance: 0, advances: [END_OF_BLOCK; 2], values: [0; 2] };
        let no_leap = Leap { bits: 0, advance: 0, advance_before_last: END_OF_BLOCK };
        let (pairs, leaps) = ([no_pair; 1 << LOOKUP_BITS], [no_leap; 1 << LOOKUP_BITS]);
        let mut code = Self { table: table.to_vec(), is_ac, symbols, pairs, leaps, long };
        if is_ac {
            (0..1 << LOOKUP_BITS).for_each(|index| code.combine(index));
        }
        Some(Rc::new(code))
    }

    /// Works out what the symbols that start with these bits do together.
    fn combine(&mut self, index: usize) {
        let (pair, leap) = (&mut self.pairs[index], &mut self.leaps[index]);
        let mut values = 0;
        while u32::from(leap.bits) < LOOKUP_BITS && leap.advance < 64 {
            let rest = (index as u64) << (64 - LOOKUP_BITS) << leap.bits;
            let next = self.symbols[lookup(rest)];
            if next.bits == 0 || u32::from(leap.bits + next.code_bits) > LOOKUP_BITS {
                return;
            }
            let (bits, advance) = (leap.bits + next.bits, leap.advance + next.advance);
            *leap = Leap { bits, advance, advance_before_last: leap.advance };
            if next.advance == END_OF_BLOCK {
                if (1..=2).contains(&values) {
                    (pair.bits, pair.advance) = (bits, advance);
                }
                return;
            }
            if values < 2 && u32::from(bits) <= LOOKUP_BITS {
                (pair.bits, pair.advance) = (bits, advance);
                pair.advances[values..].fill(advance);
                pair.values[values..].fill(next.value(rest));
            }
            values += 1;
        }
    }

    #[inline(always)]
    pub fn pair(&self, bits: u64) -> Pair {
        self.pairs[lookup(bits)]
    }

    #[inline(always)]
    pub fn leap(&self, bits: u64) -> Leap {
        self.leaps[lookup(bits)]
    }

    #[inline(always)]
    pub fn symbol(&self, bits: u64) -> Option<Symbol> {
        let symbol = self.symbols[lookup(bits)];
        if symbol.bits > 0 { Some(symbol) } else { self.long_symbol((bits >> 48) as u32) }
    }

    #[cold]
    fn long_symbol(&self, pattern: u32) -> Option<Symbol> {
        self.long.get(self.long.partition_point(|(end, _)| *end <= pattern)).map(|(_, it)| *it)
    }
}

#[inline(always)]
fn lookup(bits: u64) -> usize {
    (bits >> (64 - LOOKUP_BITS)) as usize
}
