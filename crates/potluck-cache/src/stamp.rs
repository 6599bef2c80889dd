//! What an entry remembers of the files that its value was computed from.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{SECOND, now};

/// Linux before 6.13 dates files by a clock that moves every 1 to 10 ms.
const CLOCK_TICK: u64 = SECOND / 100;
/// Some file systems keep whole seconds, and FAT only even ones.
const COARSE_CLOCK_TICK: u64 = 2 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileState {
    pub size: u64,
    pub inode: u64,
    pub modified: i64,
    /// The time of the last change to the inode. `cp -p`, `rsync` and `tar` cannot set it back.
    pub changed: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// As the function was given it, so a relative path follows the working directory.
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    /// `None` if there was no file or folder at the path.
    pub state: Option<FileState>,
}

impl Stamp {
    /// Notes a file's state. Call this before the file is read.
    ///
    /// A second change within one tick of the file system's clock could leave the state as it is.
    /// So this waits for a short tick to end, and returns `None` in the middle of a long one.
    pub fn take(path: &[u8]) -> Option<Self> {
        let state = state_of(path);
        if let Some(FileState { changed, .. }) = state {
            let age = now().abs_diff(changed as u64);
            if changed % SECOND as i64 == 0 && age < COARSE_CLOCK_TICK {
                return None;
            }
            if age < CLOCK_TICK {
                std::thread::sleep(Duration::from_nanos(CLOCK_TICK - age));
            }
        }
        Some(Self { path: path.into(), state })
    }

    pub fn is_current(&self) -> bool {
        state_of(&self.path) == self.state
    }
}

fn state_of(path: &[u8]) -> Option<FileState> {
    let found = std::fs::metadata(OsStr::from_bytes(path)).ok()?;
    let nanos = |seconds: i64, rest| seconds.wrapping_mul(SECOND as i64).wrapping_add(rest);
    (found.is_file() || found.is_dir()).then(|| FileState {
        size: found.len(),
        inode: found.ino(),
        modified: nanos(found.mtime(), found.mtime_nsec()),
        changed: nanos(found.ctime(), found.ctime_nsec()),
    })
}
