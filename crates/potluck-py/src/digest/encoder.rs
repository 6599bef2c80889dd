//! Writes Python values as tagged, length-prefixed bytes, and hashes those.

use std::collections::BTreeMap;
use std::rc::Rc;

use numpy::PyUntypedArray;
use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use xxhash_rust::xxh3::xxh3_128;

use super::arrays;
use super::record::{self, RowLayout};
use super::strings::Strings;
use super::tensors::TensorReader;

/// Deeper data is left to the Python walk, which does not recurse.
const MAX_DEPTH: usize = 8;
/// A value that takes more bytes than this is replaced by its digest. If many rows refer to it, it
/// is read only once.
const LARGE: usize = 1024;
/// The items of a container are hashed whenever this many bytes wait, so they stay in the cache.
const CHUNK: usize = 1 << 14;

/// An object that a table holds and that Python must describe, with the first row that holds it.
pub type Deferred = (usize, Py<PyAny>);

pub enum Stop {
    NotPlain,
    Raised(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

type Written = Result<(), Stop>;

enum Mode<'py> {
    Plain { simplify: Bound<'py, PyAny>, max_length: usize },
    Table { layout_of: Bound<'py, PyAny> },
}

/// How the instances of one class in a table are read.
enum Class<'py> {
    /// `digest` covers the class's number among the deferred objects, and the attributes' names.
    Record {
        layout: RowLayout<'py>,
        digest: [u8; 16],
    },
    Simplified(Bound<'py, PyAny>),
    Array,
    Tensor(TensorReader<'py>),
    Deferred,
}

/// The maps are keyed by address. Their objects are kept alive, so that no address is reused.
pub struct Encoder<'a, 'py> {
    strings: &'a mut Strings,
    mode: Mode<'py>,
    bytes: Vec<u8>,
    /// The number of times that bytes were replaced by their digest.
    digests_written: usize,
    /// The containers and instances that are being written, outermost first.
    ancestors: Vec<usize>,
    /// The position in the outermost container.
    row: usize,
    large_values: BTreeMap<usize, (Bound<'py, PyAny>, [u8; 16])>,
    classes: BTreeMap<usize, (Bound<'py, PyAny>, Rc<Class<'py>>)>,
    /// The attributes of the instances that are being written, which share one allocation.
    attributes: Vec<Bound<'py, PyAny>>,
    deferred_numbers: BTreeMap<usize, usize>,
    pub deferred: Vec<Deferred>,
    pub saw_mutable_part: bool,
}

impl<'a, 'py> Encoder<'a, 'py> {
    pub fn for_plain_data(
        strings: &'a mut Strings,
        simplify: Bound<'py, PyAny>,
        max_length: usize,
    ) -> Self {
        Self::new(strings, Mode::Plain { simplify, max_length })
    }

    pub fn for_table(strings: &'a mut Strings, layout_of: Bound<'py, PyAny>) -> Self {
        Self::new(strings, Mode::Table { layout_of })
    }

    fn new(strings: &'a mut Strings, mode: Mode<'py>) -> Self {
        Self {
            strings,
            mode,
            bytes: Vec::new(),
            digests_written: 0,
            ancestors: Vec::new(),
            row: 0,
            large_values: BTreeMap::new(),
            classes: BTreeMap::new(),
            attributes: Vec::new(),
            deferred_numbers: BTreeMap::new(),
            deferred: Vec::new(),
            saw_mutable_part: false,
        }
    }

    pub fn digest(&mut self, value: &Bound<'py, PyAny>) -> Result<[u8; 16], Stop> {
        self.write(value)?;
        Ok(hash(&self.bytes))
    }

    fn write(&mut self, value: &Bound<'py, PyAny>) -> Written {
        if let Some(text) = exactly::<PyString>(value).and_then(|text| text.to_str().ok()) {
            if let Mode::Plain { .. } = self.mode {
                self.strings.keep_if_short(text);
            }
            self.write_text(b's', value, text.as_bytes());
        } else if let Some(number) = exactly::<PyInt>(value).and_then(|it| it.extract::<i64>().ok())
        {
            self.write_word(b'i', number as u64);
        } else if let Some(number) = exactly::<PyFloat>(value) {
            self.write_word(b'f', number.value().to_bits());
        } else if let Some(flag) = exactly::<PyBool>(value) {
            self.write_word(b'?', flag.is_true().into());
        } else if value.is_none() {
            self.write_word(b'n', 0);
        } else if let Some(bytes) = exactly::<PyBytes>(value) {
            self.write_text(b'b', value, bytes.as_bytes());
        } else if self.ancestors.len() >= MAX_DEPTH || self.ancestors.contains(&address(value)) {
            self.defer(value)?;
        } else if !self.write_if_known(value) {
            let (start, digests_before) = (self.bytes.len(), self.digests_written);
            self.ancestors.push(address(value));
            self.write_compound(value)?;
            self.ancestors.pop();
            if self.bytes.len() - start > LARGE || self.digests_written > digests_before {
                let digest = self.replace_by_digest(start);
                self.remember(value, digest);
            }
        }
        Ok(())
    }

    fn write_compound(&mut self, value: &Bound<'py, PyAny>) -> Written {
        if let Some(tuple) = exactly::<PyTuple>(value) {
            self.write_tuple(tuple)
        } else if let Some(list) = exactly::<PyList>(value) {
            self.write_items(b'[', list.iter(), list.len(), |this, item| this.write(&item))
        } else if let Some(dict) = exactly::<PyDict>(value) {
            self.write_dict(dict)
        } else {
            match &self.mode {
                Mode::Plain { simplify, .. } => self.write_simplified(value, &simplify.clone()),
                Mode::Table { .. } => match &*self.class_of(value)? {
                    Class::Record { layout, digest } => self.write_record(value, layout, digest),
                    Class::Simplified(simplify) => self.write_simplified(value, simplify),
                    Class::Array => self.write_elements(value, arrays::write_array),
                    Class::Tensor(reader) => {
                        self.write_elements(value, |tensor, out| reader.write(tensor, out))
                    }
                    Class::Deferred => self.defer(value),
                },
            }
        }
    }

    fn write_tuple(&mut self, tuple: &Bound<'py, PyTuple>) -> Written {
        self.write_items(b'(', tuple.iter_borrowed(), tuple.len(), |this, item| this.write(&item))
    }

    fn write_dict(&mut self, dict: &Bound<'py, PyDict>) -> Written {
        self.write_items(b'{', record::entries(dict), dict.len(), |this, (key, item)| {
            this.write(&key)?;
            this.write(&item)
        })
    }

    fn write_items<Item>(
        &mut self,
        tag: u8,
        items: impl Iterator<Item = Item>,
        length: usize,
        write_item: impl Fn(&mut Self, Item) -> Written,
    ) -> Written {
        if matches!(self.mode, Mode::Plain { max_length, .. } if length > max_length) {
            return Err(Stop::NotPlain);
        }
        let (start, is_outermost) = (self.bytes.len(), self.ancestors.len() == 1);
        self.saw_mutable_part |= tag != b'(' && !is_outermost;
        self.write_word(tag, length as u64);
        for (position, item) in items.take(length).enumerate() {
            if is_outermost {
                self.row = position;
            }
            write_item(self, item)?;
            if self.bytes.len() - start > CHUNK {
                self.replace_by_digest(start);
            }
        }
        Ok(())
    }

    fn write_simplified(&mut self, value: &Bound<'py, PyAny>, by: &Bound<'py, PyAny>) -> Written {
        let simple = by.call1((value,))?;
        if simple.is_none() {
            return self.defer(value);
        }
        self.write_word(b'o', 0);
        self.write_compound(&simple)
    }

    fn write_elements(
        &mut self,
        value: &Bound<'py, PyAny>,
        write: impl Fn(&Bound<'py, PyAny>, &mut Vec<u8>) -> PyResult<bool>,
    ) -> Written {
        if !write(value, &mut self.bytes)? {
            return self.defer(value);
        }
        self.saw_mutable_part = true;
        Ok(())
    }

    fn write_record(
        &mut self,
        row: &Bound<'py, PyAny>,
        layout: &RowLayout<'py>,
        class_digest: &[u8; 16],
    ) -> Written {
        self.bytes.push(b'r');
        self.bytes.extend_from_slice(class_digest);
        let is_tuple = row.is_instance_of::<PyTuple>();
        self.saw_mutable_part |= layout.has_dict || !is_tuple;
        if is_tuple {
            self.write_tuple(row.cast::<PyTuple>().map_err(PyErr::from)?)?;
        }
        for name in &layout.slots {
            match record::stored_attribute(row, name) {
                Some(value) => self.write(&value)?,
                None => self.write_word(b'-', 0),
            }
        }
        if !layout.has_dict {
            return Ok(());
        }
        let start = self.attributes.len();
        if !layout.read_inline(row, &mut self.attributes) {
            self.attributes.truncate(start);
            let dict = record::instance_dict(row)?;
            if !layout.read_dict(&dict, &mut self.attributes) {
                self.attributes.truncate(start);
                self.bytes.push(b'!');
                return self.write_dict(&dict);
            }
        }
        while self.attributes.len() > start
            && let Some(value) = self.attributes.pop()
        {
            self.write(&value)?;
        }
        Ok(())
    }

    fn class_of(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Rc<Class<'py>>> {
        if let Some((_, class)) = self.classes.get(&(value.get_type_ptr() as usize)) {
            return Ok(Rc::clone(class));
        }
        let Mode::Table { layout_of } = &self.mode else { return Ok(Rc::new(Class::Deferred)) };
        let (answer, python_class) = (layout_of.call1((value,))?, value.get_type().into_any());
        let class = Rc::new(if value.is_exact_instance_of::<PyUntypedArray>() {
            Class::Array
        } else if answer.is_none() {
            Class::Deferred
        } else if let Ok(layout) = answer.extract() {
            Class::Tensor(TensorReader::new(layout))
        } else if answer.is_callable() {
            Class::Simplified(answer)
        } else {
            let layout: RowLayout = answer.extract()?;
            let header = (self.number_of(&python_class), &layout.slots, &layout.names);
            Class::Record { digest: hash(format!("{header:?}").as_bytes()), layout }
        });
        self.classes.insert(address(&python_class), (python_class, Rc::clone(&class)));
        Ok(class)
    }

    /// Leaves a value to the Python walk. In a table, its number stands for it.
    fn defer(&mut self, value: &Bound<'py, PyAny>) -> Written {
        if let Mode::Plain { .. } = self.mode {
            return Err(Stop::NotPlain);
        }
        let number = self.number_of(value);
        self.write_word(b'd', number as u64);
        Ok(())
    }

    fn number_of(&mut self, value: &Bound<'py, PyAny>) -> usize {
        *self.deferred_numbers.entry(address(value)).or_insert_with(|| {
            self.deferred.push((self.row, value.clone().unbind()));
            self.deferred.len() - 1
        })
    }

    fn write_text(&mut self, tag: u8, value: &Bound<'py, PyAny>, text: &[u8]) {
        self.strings.note_path(&text[..text.len().min(LARGE)]);
        self.write_word(tag, text.len() as u64);
        if text.len() <= LARGE {
            self.bytes.extend_from_slice(text);
        } else if !self.write_if_known(value) {
            let digest = hash(text);
            self.write_digest(digest);
            self.remember(value, digest);
        }
    }

    #[inline]
    fn write_word(&mut self, tag: u8, word: u64) {
        let mut bytes = [tag; 9];
        bytes[1..].copy_from_slice(&word.to_le_bytes());
        self.bytes.extend_from_slice(&bytes);
    }

    fn write_digest(&mut self, digest: [u8; 16]) {
        self.digests_written += 1;
        self.bytes.push(b'#');
        self.bytes.extend_from_slice(&digest);
    }

    fn replace_by_digest(&mut self, start: usize) -> [u8; 16] {
        let digest = hash(&self.bytes[start..]);
        self.bytes.truncate(start);
        self.write_digest(digest);
        digest
    }

    fn write_if_known(&mut self, value: &Bound<'py, PyAny>) -> bool {
        let known = self.large_values.get(&address(value)).map(|&(_, digest)| digest);
        known.map(|digest| self.write_digest(digest)).is_some()
    }

    /// A value with a single reference cannot be met again. The encoder holds a second reference
    /// to all but the items of a tuple, so one that two tuples share may be read twice.
    fn remember(&mut self, value: &Bound<'py, PyAny>, digest: [u8; 16]) {
        if record::reference_count(value) > 2 {
            self.large_values.insert(address(value), (value.clone(), digest));
        }
    }
}

fn address(value: &Bound<'_, PyAny>) -> usize {
    value.as_ptr() as usize
}

/// Like `cast_exact`, but it does not build an error for a value of another type.
#[inline]
fn exactly<'v, 'py, T: PyTypeInfo>(value: &'v Bound<'py, PyAny>) -> Option<&'v Bound<'py, T>> {
    if value.is_exact_instance_of::<T>() { value.cast_exact().ok() } else { None }
}

fn hash(bytes: &[u8]) -> [u8; 16] {
    xxh3_128(bytes).to_le_bytes()
}
