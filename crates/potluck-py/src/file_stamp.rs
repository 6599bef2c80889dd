//! The state of a file, by which the cache and a feed tell that it has changed.

use potluck_cache::{FileState, ReadCounts, Stamp, State};
use potluck_core::Error;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

use crate::errors::OrRaise;

/// A file's size, inode, and times of modification and change.
type Numbers = (u64, u64, i64, i64);

/// The state of a file before it was read.
#[pyclass(frozen, module = "potluck._native")]
pub struct FileStamp(pub Stamp);

#[pymethods]
impl FileStamp {
    #[new]
    fn new(path: Vec<u8>, kind: &str, state: Numbers) -> PyResult<Self> {
        let (size, inode, modified, changed) = state;
        let file = FileState { size, inode, modified, changed };
        let state = match kind {
            "absent" => State::Absent,
            "folder" => State::Folder { inode },
            "listed folder" => State::ListedFolder(file),
            "file" => State::File(file),
            _ => return Err(Error::invalid(format!("no stamp is of kind {kind:?}"))).or_raise(),
        };
        Ok(Self(Stamp { path, state }))
    }

    #[getter]
    fn path<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.path)
    }

    #[getter]
    fn kind(&self) -> &'static str {
        match self.0.state {
            State::Absent => "absent",
            State::Folder { .. } => "folder",
            State::ListedFolder(_) => "listed folder",
            State::File(_) => "file",
        }
    }

    /// The numbers that do not count for this kind are zero.
    #[getter]
    fn state(&self) -> Numbers {
        match self.0.state {
            State::Absent => (0, 0, 0, 0),
            State::Folder { inode } => (0, inode, 0, 0),
            State::ListedFolder(it) | State::File(it) => {
                (it.size, it.inode, it.modified, it.changed)
            }
        }
    }

    fn is_current(&self) -> bool {
        self.0.is_current()
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>, &'static str, Numbers)) {
        (py.get_type::<Self>(), (self.path(py), self.kind(), self.state()))
    }
}

/// Returns `None` if the file changed so recently that another change might not show.
#[pyfunction]
#[pyo3(signature = (path, is_listed = false))]
pub fn stamp_file(py: Python<'_>, path: &[u8], is_listed: bool) -> Option<FileStamp> {
    py.detach(|| Stamp::take(path, is_listed)).map(FileStamp)
}

/// The bytes that this thread has read, and those that the others have read from files.
#[pyfunction]
pub fn read_counts(counts_others: bool) -> (i64, i64) {
    let ReadCounts { by_this_thread, by_others } = ReadCounts::now(counts_others);
    (by_this_thread, by_others)
}
