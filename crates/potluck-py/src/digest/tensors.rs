//! Reads the small tensors in a table, through DLPack. Asking a tensor for its type, device, shape
//! and address one by one takes several times as long.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use super::arrays::{MAX_BYTES, write_shape};
use super::record;

const CPU: i32 = 1;
/// A complex tensor may stand for the conjugate of what its memory holds.
const COMPLEX: u8 = 5;

/// DLPack's `DLTensor`.
#[repr(C)]
struct Description {
    data: *const u8,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    strides: *const usize,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`, in version 1.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// See `TensorLayout` in Python.
#[derive(FromPyObject)]
pub struct TensorLayout<'py> {
    exchange: Option<Bound<'py, PyCapsule>>,
    to_dlpack: Bound<'py, PyAny>,
    doubtful: Vec<(usize, usize)>,
    is_private: Bound<'py, PyAny>,
}

pub struct TensorReader<'py> {
    layout: TensorLayout<'py>,
    describe: Option<Describe>,
    /// Whether each tensor that rows are views of is private, by its address. The tensors are kept
    /// alive, so that no address is reused.
    bases: RefCell<BTreeMap<usize, (Bound<'py, PyAny>, bool)>>,
}

impl<'py> TensorReader<'py> {
    pub fn new(layout: TensorLayout<'py>) -> Self {
        let table = layout.exchange.as_ref();
        let table = table.and_then(|it| it.pointer_checked(Some(c"dlpack_exchange_api")).ok());
        // SAFETY: A capsule of this name points to a table that lives as long as the process and
        // begins with its version. The rest is read only if that is 1.
        let describe = table.and_then(|table| unsafe {
            let table = table.cast::<Exchange>().as_ptr();
            if (*table).version[0] == 1 { (*table).describe } else { None }
        });
        Self { layout, describe, bases: RefCell::default() }
    }

    /// Like [`write_array`](super::arrays::write_array), for a `torch.Tensor`.
    pub fn write(&self, tensor: &Bound<'py, PyAny>, out: &mut Vec<u8>) -> PyResult<bool> {
        let py = tensor.py();
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || !record::instance_dict(tensor)?.is_empty()
        {
            return Ok(false);
        }
        let start = out.len();
        let Some((address, is_written)) = self.try_write(tensor, out) else { return Ok(false) };
        if !self.is_private(tensor, address)? {
            out.truncate(start);
            return Ok(false);
        }
        if is_written {
            return Ok(true);
        }
        let dense = tensor.call_method0(intern!(py, "contiguous"))?;
        Ok(self.try_write(&dense, out).is_some_and(|(_, is_written)| is_written))
    }

    /// The tensor's address, and whether it was contiguous and so has been written. `None` for one
    /// that is not a small array in the CPU's memory.
    fn try_write(&self, tensor: &Bound<'py, PyAny>, out: &mut Vec<u8>) -> Option<(usize, bool)> {
        let Some(describe) = self.describe else {
            let capsule = self.layout.to_dlpack.call1((tensor,)).ok()?;
            let managed = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dltensor"));
            // SAFETY: A capsule of this name begins with a description, and keeps the tensor alive.
            return unsafe { write_described(managed.ok()?.cast().as_ref(), out) };
        };
        let mut description = MaybeUninit::uninit();
        // SAFETY: The function belongs to this object's class, and the GIL is held. It either sets
        // an exception or fills in the description, which holds until Python code runs again.
        unsafe {
            if describe(tensor.as_ptr(), description.as_mut_ptr()) != 0 {
                ffi::PyErr_Clear();
                return None;
            }
            write_described(description.assume_init_ref(), out)
        }
    }

    fn is_private(&self, tensor: &Bound<'py, PyAny>, address: usize) -> PyResult<bool> {
        let TensorLayout { doubtful, is_private, .. } = &self.layout;
        let ask = || is_private.call1((tensor,))?.is_truthy();
        let base = tensor.getattr(intern!(tensor.py(), "_base"))?;
        if base.is_none() {
            let next = doubtful.get(doubtful.partition_point(|(_, end)| *end <= address));
            return if next.is_some_and(|(start, _)| *start <= address) { ask() } else { Ok(true) };
        }
        let (mut verdicts, key) = (self.bases.borrow_mut(), base.as_ptr() as usize);
        if let Some((_, verdict)) = verdicts.get(&key) {
            return Ok(*verdict);
        }
        let verdict = ask()?;
        verdicts.insert(key, (base, verdict));
        Ok(verdict)
    }
}

/// # Safety
///
/// The description must be that of a live tensor.
unsafe fn write_described(tensor: &Description, out: &mut Vec<u8>) -> Option<(usize, bool)> {
    let count = usize::try_from(tensor.dimensions).ok()?;
    let numbers = |first: *const usize| match first.is_null() {
        true => &[][..],
        // SAFETY: The shape and the strides have one number for each dimension.
        false => unsafe { std::slice::from_raw_parts(first, count) },
    };
    let (shape, strides) = (numbers(tensor.shape), numbers(tensor.strides));
    let items = shape.iter().fold(1, |items: usize, length| items.saturating_mul(*length));
    let bytes = items.saturating_mul(usize::from(tensor.bits / 8));
    let is_plain = tensor.type_code != COMPLEX && tensor.bits >= 8 && tensor.lanes == 1;
    if tensor.device[0] != CPU || !is_plain || bytes > MAX_BYTES {
        return None;
    }
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    let is_contiguous = (1..=strides.len()).all(|axis| {
        bytes == 0
            || shape[axis - 1] == 1
            || strides[axis - 1] == shape[axis..].iter().product::<usize>()
    });
    if bytes > 0 && tensor.data.is_null() {
        return None;
    }
    if is_contiguous {
        out.extend_from_slice(&[b't', tensor.type_code, tensor.bits]);
        write_shape(shape, out);
        if bytes > 0 {
            // SAFETY: A contiguous tensor in the CPU's memory has this many bytes at its address.
            out.extend_from_slice(unsafe { std::slice::from_raw_parts(start, bytes) });
        }
    }
    Some((start as usize, is_contiguous))
}
