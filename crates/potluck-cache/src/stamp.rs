//! What is remembered of the files that a value was computed from.

use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Stat, StatxFlags, StatxTimestamp};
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// There is no file or folder at the path.
    Absent,
    /// A folder that was only tested for. Files may come and go in it.
    Folder {
        inode: u64,
    },
    ListedFolder(FileState),
    File(FileState),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// As the function was given it, so a relative path follows the working directory.
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    pub state: State,
}

impl Stamp {
    /// Notes a file's state. Call this before the file is read.
    ///
    /// A second change within one tick of the file system's clock could leave the state as it is.
    /// So this waits for a short tick to end, and returns `None` in the middle of a long one.
    pub fn take(path: &[u8], is_listed: bool) -> Option<Self> {
        let state = state_of(path, is_listed);
        if let State::File(file) | State::ListedFolder(file) = state {
            let rest = rest_of_tick(file.changed);
            if rest > CLOCK_TICK {
                return None;
            }
            std::thread::sleep(Duration::from_nanos(rest));
        }
        Some(Self { path: path.into(), state })
    }

    pub fn is_current(&self) -> bool {
        state_of(&self.path, matches!(self.state, State::ListedFolder(_))) == self.state
    }
}

pub fn time_of_change(file: &Stat) -> i64 {
    file.st_ctime.wrapping_mul(SECOND as i64).wrapping_add(file.st_ctime_nsec as i64)
}

/// For how much longer another change to a file could get the same time as the last one.
pub fn rest_of_tick(changed: i64) -> u64 {
    let tick = if changed % SECOND as i64 == 0 { COARSE_CLOCK_TICK } else { CLOCK_TICK };
    tick.saturating_sub(now().abs_diff(changed as u64))
}

fn state_of(path: &[u8], is_listed: bool) -> State {
    // NFS would otherwise answer from what it learned up to a minute ago.
    let found = rustix::fs::statx(CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
    let Ok(found) = found else { return State::Absent };
    let nanos = |time: StatxTimestamp| {
        time.tv_sec.wrapping_mul(SECOND as i64).wrapping_add(time.tv_nsec.into())
    };
    let file = FileState {
        size: found.stx_size,
        inode: found.stx_ino,
        modified: nanos(found.stx_mtime),
        changed: nanos(found.stx_ctime),
    };
    match FileType::from_raw_mode(found.stx_mode.into()) {
        FileType::RegularFile => State::File(file),
        FileType::Directory if is_listed => State::ListedFolder(file),
        FileType::Directory => State::Folder { inode: file.inode },
        _ => State::Absent,
    }
}
