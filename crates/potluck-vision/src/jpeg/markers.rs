//! Tells whether a JPEG file is so plain that decoding it cannot fail halfway.
//!
//! libjpeg finds fault with the headers before the first row, and with markers only when it meets
//! them. Within a scan it makes pixels of any bytes. So a file with one scan, whose markers are in
//! order to its end, decodes if it starts to.

use std::ops::Range;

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

/// Where in the file the parts of its scan lie.
#[derive(Clone, Debug)]
pub struct Scan {
    /// The Huffman tables of each component, for the first coefficient and for the others.
    pub tables: Vec<[Range<usize>; 2]>,
    pub data: Range<usize>,
}

/// The frame of a plain file. The scan is described if it has its tables and never restarts.
pub fn inspect(file: &[u8]) -> Option<(Frame, Option<Scan>)> {
    let mut rest = file.strip_prefix(&[0xff, START])?;
    let (mut frame, mut tables, mut restarts) = (None, Tables::default(), false);
    loop {
        let [0xff, marker, high, low, after @ ..] = rest else { return None };
        let len = usize::from(u16::from_be_bytes([*high, *low])).checked_sub(2)?;
        let (start, segment) = (file.len() - after.len(), after.get(..len)?);
        rest = &after[len..];
        match *marker {
            BASELINE | EXTENDED if frame.is_none() => frame = Some((read_frame(segment)?, segment)),
            HUFFMAN_TABLES => read_tables(file, start..start + len, &mut tables)?,
            RESTART_INTERVAL => restarts = true,
            QUANTIZATION_TABLES | COMMENT | 0xe0..=0xef => {}
            SCAN => {
                let (frame, frame_segment) = frame?;
                let components = segment.get(1..)?.as_chunks::<2>().0.iter().take(frame.bands);
                let names = frame_segment[6..].iter().step_by(3);
                let is_in_order = components.clone().map(|[name, _]| name).eq(names);
                if usize::from(segment[0]) != frame.bands || !is_in_order {
                    return None;
                }
                let (end, has_restarted) = end_of_scan(rest)?;
                let table = |class: usize, id: u8| tables[class].get(usize::from(id))?.clone();
                let pairs =
                    components.map(|[_, ids]| Some([table(0, ids >> 4)?, table(1, ids & 15)?]));
                let tables = pairs.collect::<Option<_>>().filter(|_| !restarts && !has_restarted);
                let data = start + len..start + len + end;
                return Some((frame, tables.map(|tables| Scan { tables, data })));
            }
            _ => return None,
        }
    }
}

/// By class and by number.
type Tables = [[Option<Range<usize>>; 4]; 2];

fn read_tables(file: &[u8], mut segment: Range<usize>, tables: &mut Tables) -> Option<()> {
    while let [name, rest @ ..] = &file[segment.clone()] {
        let len = 16 + rest.get(..16)?.iter().copied().map(usize::from).sum::<usize>();
        let place = tables.get_mut(usize::from(name >> 4))?.get_mut(usize::from(name & 15))?;
        *place = Some(segment.start + 1..segment.start + 1 + rest.get(..len)?.len());
        segment.start += 1 + len;
    }
    Some(())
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

/// Also says whether the scan has restart markers.
fn end_of_scan(scan: &[u8]) -> Option<(usize, bool)> {
    let mut restarts = 0_usize;
    for at in memchr::memchr_iter(0xff, scan) {
        match *scan.get(at + 1)? {
            0 => {}
            END => return Some((at, restarts > 0)),
            marker if marker == FIRST_RESTART + (restarts % 8) as u8 => restarts += 1,
            _ => return None,
        }
    }
    None
}
