//! The image kernels, for `potluck._images`. Each refuses arguments that it leaves to Pillow.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadwriteArray1, PyUntypedArrayMethods};
use potluck_core::{Error, Result};
use potluck_shm::{BULK_BYTES, BufferPool};
use potluck_vision::resize::{Axis, Filter, Resize};
use potluck_vision::tone::Table;
use potluck_vision::{Bytes, Image, Plane, Rectangle, Turn};
use potluck_vision::{affine, blur, color, convolve, jpeg, tone};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::errors::OrRaise;
use crate::memory::Memory;

/// A worker frees a whole batch of tensors at once. The allocator would give that memory back to
/// the kernel, and faulting it in again costs more than resizing. So this many are kept, if small.
const KEPT_TENSORS: usize = 512;
const MAX_KEPT_BYTES: usize = 4 << 20;

thread_local! {
    static TENSORS: BufferPool = BufferPool::default();
}

/// The bytes of a NumPy array that nobody writes to.
struct ArrayBytes {
    address: usize,
    len: usize,
    _owner: Py<PyArray1<u8>>,
}

impl AsRef<[u8]> for ArrayBytes {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the array is contiguous and kept alive, and `Pixels::over` is given only arrays
        // that nobody writes to while their pixels live.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct JpegDecoder(Arc<jpeg::Decoder>);

#[pymethods]
impl JpegDecoder {
    #[new]
    #[allow(unsafe_code)]
    fn new(pillow_module: PathBuf) -> PyResult<Self> {
        // SAFETY: the one caller passes the file of `PIL._imaging`, which it has imported.
        Ok(Self(unsafe { jpeg::Decoder::of(&pillow_module) }.or_raise()?.into()))
    }

    fn open(&self, file: PyBackedBytes) -> PyResult<Pixels> {
        Ok(Pixels(jpeg::Jpeg::new(self.0.clone(), Arc::new(file)).or_raise()?.into()))
    }
}

#[pyclass(frozen, module = "potluck._native")]
pub struct Pixels(Image);

fn compute<T: Into<Image> + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<Pixels> {
    Ok(Pixels(py.detach(work).or_raise()?.into()))
}

/// Sums of bytes with such weights fit an integer.
fn is_moderate(weight: &f32) -> bool {
    weight.abs() < 1e5
}

impl Pixels {
    fn three_planes(&self) -> Result<[Plane; 3]> {
        self.0.planes()?.try_into().map_err(|_| Error::invalid("the image has no colour"))
    }

    fn tables<'a, T>(&self, values: &'a [T]) -> Result<&'a [Table<T>]> {
        match values.as_chunks() {
            (tables, []) if tables.len() == self.0.bands() => Ok(tables),
            _ => Err(Error::invalid("each band needs a table of 256 values")),
        }
    }
}

#[pymethods]
impl Pixels {
    /// `data` has one or three bytes for each pixel, or if `is_planar` a plane after the other.
    #[staticmethod]
    #[pyo3(signature = (data, size, is_planar = false))]
    fn over(data: Bound<'_, PyArray1<u8>>, size: (u32, u32), is_planar: bool) -> PyResult<Self> {
        if !data.is_contiguous() {
            return Err(Error::invalid("the pixels are not in rows")).or_raise();
        }
        let (address, len) = (data.data().expose_provenance(), data.len());
        let bytes: Bytes = Arc::new(ArrayBytes { address, len, _owner: data.unbind() });
        let size = (size.0 as usize, size.1 as usize);
        Ok(Self(potluck_vision::Pixels::over(bytes, size, is_planar).or_raise()?.into()))
    }

    #[staticmethod]
    fn filled(color: Vec<u8>, size: (NonZeroU16, NonZeroU16)) -> PyResult<Self> {
        if !matches!(color.len(), 1 | 3) {
            return Err(Error::invalid("a colour has one band or three")).or_raise();
        }
        let plane = |byte| Plane::filled(byte, size.0.get().into(), size.1.get().into());
        Ok(Self(color.into_iter().map(plane).collect::<Vec<_>>().into()))
    }

    #[staticmethod]
    fn merge(py: Python<'_>, bands: [Py<Self>; 3]) -> PyResult<Self> {
        let bands = bands.each_ref().map(|band| &band.get().0);
        compute(py, || {
            if bands.iter().any(|band| band.bands() != 1 || band.size() != bands[0].size()) {
                return Err(Error::invalid("the bands do not match"));
            }
            Ok(bands.into_iter().map(Image::planes).collect::<Result<Vec<_>>>()?.concat())
        })
    }

    #[getter]
    fn size(&self) -> (usize, usize) {
        self.0.size()
    }

    #[getter]
    fn bands(&self) -> usize {
        self.0.bands()
    }

    fn crop(&self, py: Python<'_>, edges: [usize; 4]) -> PyResult<Self> {
        let [left, top, right, bottom] = edges;
        compute(py, || self.0.crop(Rectangle { x: left..right, y: top..bottom }))
    }

    /// A crop that is about to be resized.
    fn view(&self, edges: [usize; 4]) -> PyResult<Self> {
        let [left, top, right, bottom] = edges;
        Ok(Self(self.0.view(Rectangle { x: left..right, y: top..bottom }).or_raise()?))
    }

    /// `filter` is Pillow's number for it.
    fn resize(
        &self,
        py: Python<'_>,
        size: (usize, usize),
        filter: u8,
        edges: [f32; 4],
        goes_down_first: bool,
    ) -> PyResult<Self> {
        let filter = match filter {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            _ => return Err(Error::invalid("that filter is not native")).or_raise(),
        };
        let ([left, top, right, bottom], (width, height)) = (edges, self.size());
        let x = Axis { from: width, span: left..right, to: size.0 };
        let y = Axis { from: height, span: top..bottom, to: size.1 };
        compute(py, || self.0.resize(Resize { x, y, filter, goes_down_first }))
    }

    fn turn(
        &self,
        py: Python<'_>,
        flips_across: bool,
        flips_down: bool,
        transposes: bool,
    ) -> PyResult<Self> {
        compute(py, || self.0.turn(Turn { flips_across, flips_down, transposes }))
    }

    fn drawn_over(
        &self,
        py: Python<'_>,
        background: &Self,
        matrix: [f64; 6],
        is_bicubic: bool,
    ) -> PyResult<Self> {
        let (source, background) = (&self.0, &background.0);
        compute(py, || {
            affine::transform(&source.planes()?, &background.planes()?, matrix, is_bicubic)
        })
    }

    fn blend(&self, py: Python<'_>, other: &Self, alpha: f32, rounds: bool) -> PyResult<Self> {
        compute(py, || {
            if (self.size(), self.bands()) != (other.size(), other.bands()) || !is_moderate(&alpha)
            {
                return Err(Error::invalid("the images do not match"));
            }
            let pairs = self.0.planes()?.into_iter().zip(other.0.planes()?);
            Ok(pairs.map(|(from, to)| tone::blend(&from, &to, alpha, rounds)).collect::<Vec<_>>())
        })
    }

    fn convolve(
        &self,
        py: Python<'_>,
        kernel: [f32; 9],
        divisor: f32,
        offset: f32,
    ) -> PyResult<Self> {
        let kernel = kernel.map(|weight| weight / divisor);
        compute(py, || {
            if !kernel.iter().chain([&offset]).all(is_moderate) {
                return Err(Error::invalid("the kernel's sums may overflow"));
            }
            let convolved = |plane: &Plane| convolve::three_by_three(plane, kernel, offset);
            Ok(self.0.planes()?.iter().map(convolved).collect::<Vec<_>>())
        })
    }

    fn box_blur(&self, py: Python<'_>, radii: [f32; 2], passes: u8) -> PyResult<Self> {
        compute(py, || blur::with_boxes(&self.0.pixels()?, radii, passes))
    }

    fn gaussian_blur(&self, py: Python<'_>, sigmas: [f32; 2], passes: u8) -> PyResult<Self> {
        self.box_blur(py, sigmas.map(|sigma| blur::box_radius(sigma, passes)), passes)
    }

    fn separable_filter(&self, py: Python<'_>, across: Vec<f64>, down: Vec<f64>) -> PyResult<Self> {
        compute(py, || blur::with_weights(&self.0.pixels()?, [&across, &down]))
    }

    fn to_gray(&self, py: Python<'_>) -> PyResult<Self> {
        compute(py, || Ok(vec![color::gray(&self.three_planes()?)]))
    }

    fn gray_to_rgb(&self, py: Python<'_>) -> PyResult<Self> {
        compute(py, || self.0.gray_to_color())
    }

    fn to_hsv(&self, py: Python<'_>) -> PyResult<Self> {
        compute(py, || Ok(color::to_hsv(&self.three_planes()?).to_vec()))
    }

    fn hsv_to_rgb(&self, py: Python<'_>) -> PyResult<Self> {
        compute(py, || Ok(color::from_hsv(&self.three_planes()?).to_vec()))
    }

    fn split(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        let planes = py.detach(|| self.0.planes()).or_raise()?;
        Ok(planes.into_iter().map(|plane| Self(vec![plane].into())).collect())
    }

    fn look_up(&self, py: Python<'_>, tables: Vec<u8>) -> PyResult<Self> {
        compute(py, || {
            let pairs = self.0.planes()?.into_iter().zip(self.tables(&tables)?);
            Ok(pairs.map(|(plane, table)| tone::look_up(&plane, table)).collect::<Vec<_>>())
        })
    }

    fn histogram(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        py.detach(|| Ok(self.0.planes()?.iter().flat_map(tone::histogram).collect())).or_raise()
    }

    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (pixels, (width, height)) = (py.detach(|| self.0.pixels()).or_raise()?, self.size());
        PyBytes::new_with(py, width * height * self.bands(), |bytes| {
            pixels.pack(bytes);
            Ok(())
        })
    }

    /// The bytes of one band after the other.
    fn planar_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<u8>>> {
        let bytes = py.detach(|| self.0.planes().map(|planes| Plane::concatenated(&planes)));
        Ok(PyArray1::from_vec(py, bytes.or_raise()?))
    }

    /// Writes the float of each byte, in planes, into a row of a column of `column_bytes`.
    fn widen_into(
        &self,
        py: Python<'_>,
        tables: PyReadonlyArray1<f32>,
        mut into: PyReadwriteArray1<u8>,
        column_bytes: usize,
    ) -> PyResult<()> {
        let (tables, (width, height)) = (self.tables(tables.as_slice()?).or_raise()?, self.size());
        let floats = bytemuck::try_cast_slice_mut(into.as_slice_mut()?).ok();
        let Some(floats) = floats.filter(|it| it.len() == width * height * self.bands()) else {
            return Err(Error::internal("an image does not fit its row")).or_raise();
        };
        let widen = if column_bytes < BULK_BYTES { tone::widen } else { tone::widen_past_cache };
        py.detach(|| self.0.planes().map(|planes| widen(&planes, tables, floats))).or_raise()
    }

    /// The float of each byte, in planes or else in pixels.
    fn widen(
        &self,
        py: Python<'_>,
        tables: PyReadonlyArray1<f32>,
        is_planar: bool,
    ) -> PyResult<Memory> {
        let (tables, (width, height)) = (self.tables(tables.as_slice()?).or_raise()?, self.size());
        let len = width * height * self.bands() * size_of::<f32>();
        let pool =
            if len <= MAX_KEPT_BYTES { TENSORS.with(Clone::clone) } else { BufferPool::default() };
        pool.keep_at_least(KEPT_TENSORS);
        let widen = if is_planar { tone::widen } else { tone::widen_packed };
        py.detach(|| {
            let (planes, mut floats) = (self.0.planes()?, pool.take(len)?);
            widen(&planes, tables, bytemuck::cast_slice_mut(floats.bytes_mut()));
            Ok(floats.into())
        })
        .or_raise()
    }
}
