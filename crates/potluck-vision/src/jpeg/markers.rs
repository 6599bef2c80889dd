//! Tells whether a JPEG file is so plain that decoding it cannot fail halfway.
//!
//! libjpeg finds fault with the headers before the first row, and with markers only when it meets
//! them. Within a scan it makes pixels of any bytes. So a file with one scan, whose markers are in
//! order to its end, decodes if it starts to.

const BASELINE: u8 = 0xc0;
const EXTENDED: u8 = 0xc1;
const HUFFMAN_TABLES: u8 = 0xc4;
const FIRST_RESTART: u8 = 0xd0;
const START: u8 = 0xd8;
const END: u8 = 0xd9;
const SCAN: u8 = 0xda;
const QUANTIZATION_TABLES: u8 = 0xdb;
const RESTART_INTERVAL: u8 = 0xdd;
const COMMENT: u8 = 0xfe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub size: (usize, usize),
    pub bands: usize,
    /// The pixels across and down that share one sample of colour.
    pub subsampling: (usize, usize),
}

/// The frame of a plain file.
pub fn inspect(file: &[u8]) -> Option<Frame> {
    let (mut rest, mut frame) = (file.strip_prefix(&[0xff, START])?, None);
    loop {
        let [0xff, marker, high, low, after @ ..] = rest else { return None };
        let len = usize::from(u16::from_be_bytes([*high, *low])).checked_sub(2)?;
        let (segment, after) = after.split_at_checked(len)?;
        rest = after;
        match *marker {
            BASELINE | EXTENDED if frame.is_none() => frame = Some(read_frame(segment)?),
            HUFFMAN_TABLES | QUANTIZATION_TABLES | RESTART_INTERVAL | COMMENT | 0xe0..=0xef => {}
            SCAN => {
                let bands = usize::from(*segment.first()?);
                return frame.filter(|frame| frame.bands == bands && reaches_end(rest));
            }
            _ => return None,
        }
    }
}

fn read_frame(segment: &[u8]) -> Option<Frame> {
    let [8, height_high, height_low, width_high, width_low, _, components @ ..] = segment else {
        return None;
    };
    let side = |high: &u8, low: &u8| usize::from(u16::from_be_bytes([*high, *low]));
    let (bands, subsampling) = match components {
        [_, 0x11, _] => (1, (1, 1)),
        [_, luma @ (0x11 | 0x21 | 0x22), _, _, 0x11, _, _, 0x11, _] => {
            (3, (usize::from(luma >> 4), usize::from(luma & 0xf)))
        }
        _ => return None,
    };
    let size = (side(width_high, width_low), side(height_high, height_low));
    Some(Frame { size, bands, subsampling })
}

fn reaches_end(scan: &[u8]) -> bool {
    let mut restarts = 0;
    for at in memchr::memchr_iter(0xff, scan) {
        match scan.get(at + 1) {
            Some(0) => {}
            Some(&END) => return true,
            Some(&marker) if marker == FIRST_RESTART + restarts => restarts = (restarts + 1) % 8,
            _ => return false,
        }
    }
    false
}
