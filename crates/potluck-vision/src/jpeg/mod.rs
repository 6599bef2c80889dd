//! Decodes a part of a JPEG file, with the libjpeg-turbo that Pillow has loaded.
//!
//! That very library gives Pillow's pixels even for a damaged scan, is updated with Pillow, and has
//! its vector code without an assembler where Potluck is built.

#![allow(unsafe_code)]

mod codes;
mod entropy;
mod markers;

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_LAZY};
use potluck_core::{Error, Result};

use crate::pixels::Pixels;
use crate::plane::{Bytes, Rectangle};
use entropy::{Coefficients, Reader};
use markers::{Frame, Scan};

/// In the order of `struct functions` in decode.c.
const NAMES: [&str; 9] = [
    "jpeg_std_error",
    "jpeg_CreateDecompress",
    "jpeg_mem_src",
    "jpeg_read_header",
    "jpeg_start_decompress",
    "jpeg_crop_scanline",
    "jpeg_skip_scanlines",
    "jpeg_read_scanlines",
    "jpeg_destroy_decompress",
];
/// Subsampled colour is smoothed over neighbouring samples, but not past the edge of a crop.
const SMOOTHING_MARGIN: usize = 8;

#[repr(C)]
struct Functions {
    addresses: [Option<unsafe extern "C" fn()>; NAMES.len()],
    version: c_int,
    decoder_bytes: c_int,
}

#[repr(C)]
struct Request {
    file: *const u8,
    file_bytes: usize,
    size: [c_uint; 2],
    bands: c_uint,
    left_and_columns: [c_uint; 2],
    top_and_rows: [c_uint; 2],
    out: *mut u8,
    read_unit: unsafe extern "C" fn(*mut c_void, *mut *mut Coefficients) -> c_int,
    reader: *mut c_void,
}

/// # Safety
///
/// `reader` is a [`Reader`]. `blocks` is null, or lists the distinct blocks of one unit of its file.
unsafe extern "C" fn read_unit(reader: *mut c_void, blocks: *mut *mut Coefficients) -> c_int {
    // SAFETY: the caller vouches for both, and a pointer that is not null is as good as a reference.
    let (reader, blocks) = unsafe {
        let reader = &mut *reader.cast::<Reader>();
        let count = reader.blocks_in_unit();
        let list = || std::slice::from_raw_parts_mut(blocks.cast::<&mut Coefficients>(), count);
        (reader, if blocks.is_null() { &mut [] } else { list() })
    };
    reader.read_unit(blocks);
    1
}

unsafe extern "C" {
    fn potluck_jpeg_introduce(functions: *mut Functions) -> c_int;
    fn potluck_jpeg_decode(functions: *const Functions, request: *const Request) -> c_int;
}

pub struct Decoder {
    functions: Functions,
    _library: Library,
}

impl Decoder {
    /// Finds libjpeg-turbo among the dependencies of Pillow's extension module.
    ///
    /// # Safety
    ///
    /// `module` must be loaded already, and its `jpeg_` functions must be libjpeg's.
    pub unsafe fn of(module: &Path) -> Result<Self> {
        let missing = |why| Error::unavailable(format!("Pillow has no libjpeg-turbo: {why}"));
        // SAFETY: the module is loaded already, so no initialiser runs.
        let library = unsafe { Library::open(Some(module), RTLD_LAZY) }.map_err(missing)?;
        let mut functions =
            Functions { addresses: [None; NAMES.len()], version: 0, decoder_bytes: 0 };
        for (address, name) in functions.addresses.iter_mut().zip(NAMES) {
            // SAFETY: the symbol is a function, which only decode.c calls, by its true type.
            *address = Some(*unsafe { library.get(name) }.map_err(missing)?);
        }
        // SAFETY: every address is set, and the caller vouches for what they are.
        if unsafe { potluck_jpeg_introduce(&raw mut functions) } == 0 {
            return Err(Error::unavailable("Pillow's libjpeg has an unknown interface"));
        }
        Ok(Self { functions, _library: library })
    }
}

/// A file that is known to decode.
#[derive(Clone)]
pub struct Jpeg {
    decoder: Arc<Decoder>,
    file: Bytes,
    frame: Frame,
    scan: Option<Scan>,
}

impl Jpeg {
    /// Refuses a file that is damaged or unusual.
    pub fn new(decoder: Arc<Decoder>, file: Bytes) -> Result<Self> {
        let plain = markers::inspect((*file).as_ref());
        let (frame, scan) = plain.ok_or_else(|| Error::invalid("the file is no plain JPEG"))?;
        let jpeg = Self { decoder, file, frame, scan };
        jpeg.read(&Rectangle::whole((frame.size.0, 0)), None).map(|_| jpeg)
    }

    pub fn size(&self) -> (usize, usize) {
        self.frame.size
    }

    pub fn bands(&self) -> usize {
        self.frame.bands
    }

    pub(crate) fn held_bytes(&self) -> usize {
        (*self.file).as_ref().len()
    }

    pub(crate) fn decode(&self, part: &Rectangle) -> Result<Pixels> {
        let Frame { size: (width, _), subsampling: (across, down), .. } = self.frame;
        let margin = if across > 1 { SMOOTHING_MARGIN } else { 0 };
        // libjpeg starts a crop at a whole unit of blocks. Skipping whole units of rows as well
        // keeps to the simplest of its ways to skip.
        let left = part.x.start.saturating_sub(margin) / (8 * across) * (8 * across);
        let top = part.y.start / (8 * down) * (8 * down);
        let read = Rectangle { x: left..width.min(part.x.end + margin), y: top..part.y.end };
        let file = (*self.file).as_ref();
        let mut reader =
            self.scan.as_ref().and_then(|it| Reader::new(file, &self.frame, it, &read.x));
        let mut bytes = self.read(&read, reader.as_mut())?;
        if reader.is_some_and(|reader| reader.has_given_up) {
            bytes = self.read(&read, None)?;
        }
        let pixels = Pixels::over(Arc::new(bytes), read.size(), false)?;
        let x = part.x.start - left..part.x.end - left;
        Ok(pixels.crop(&Rectangle { x, y: part.y.start - top..read.y.len() }))
    }

    fn read(&self, part: &Rectangle, reader: Option<&mut Reader>) -> Result<Vec<u8>> {
        let (file, len) = ((*self.file).as_ref(), part.x.len() * part.y.len() * self.frame.bands);
        let mut out = Vec::new();
        out.try_reserve_exact(len).map_err(|_| Error::unavailable("no memory for an image"))?;
        // A frame's sides have 16 bits.
        let pair = |a: usize, b: usize| [a as c_uint, b as c_uint];
        let request = Request {
            file: file.as_ptr(),
            file_bytes: file.len(),
            size: pair(self.frame.size.0, self.frame.size.1),
            bands: self.frame.bands as c_uint,
            left_and_columns: pair(part.x.start, part.x.len()),
            top_and_rows: pair(part.y.start, part.y.len()),
            out: out.as_mut_ptr(),
            read_unit,
            reader: reader.map_or(std::ptr::null_mut(), std::ptr::from_mut).cast(),
        };
        // SAFETY: `out` has room for the part. decode.c writes only once libjpeg has agreed to the
        // part's width and bands, and reports success only if it wrote every row.
        unsafe {
            if potluck_jpeg_decode(&raw const self.decoder.functions, &raw const request) == 0 {
                return Err(Error::invalid("libjpeg cannot decode the file"));
            }
            out.set_len(len);
        }
        Ok(out)
    }
}
