//! The folder that holds one user's entries, and the names in it.
//!
//! ```text
//! DIRECTORY/v1-UID/ledger
//!                  FUNCTION/ARGUMENTS      an entry; both are digests in hexadecimal
//!                  new-COST-PID-TIME       an entry that is being written
//! ```
//!
//! The folder's owner and mode are checked on an open descriptor, and everything else is reached
//! through that descriptor. So the directory around it may be one that others can write to.

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use potluck_shm::Uninherited;
use rustix::fs::{Mode, OFlags};

use crate::{Key, SECOND, entry, now};

pub const LEDGER: &str = "ledger";
pub const BLOCK: u64 = 4096;
/// What an entry's name can take in its folder.
pub const NAME_BYTES: u64 = 128;

/// `POTLUCK_CACHE_DIR`, or `potluck` in the user's cache directory.
pub fn default_directory() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir);
    let path = variable("POTLUCK_CACHE_DIR").unwrap_or_else(|| {
        variable("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache")).join("potluck")
    });
    let path = path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home().join(rest));
    std::path::absolute(&path).unwrap_or(path)
}

/// What a file of this size takes on disk.
pub fn disk_size(size: u64) -> u64 {
    size.div_ceil(BLOCK).saturating_mul(BLOCK)
}

pub fn folder_name(function: u128) -> String {
    format!("{function:032x}")
}

pub fn entry_name(key: Key) -> String {
    format!("{:032x}/{:032x}", key.function, key.arguments)
}

pub fn parse_digest(name: &str) -> Option<u128> {
    u128::from_str_radix(name, 16).ok().filter(|&digest| folder_name(digest) == name)
}

pub fn temporary_name(cost: u64) -> String {
    format!("new-{cost}-{}-{}", rustix::thread::gettid().as_raw_nonzero(), now())
}

/// The bytes that the writer of a temporary file has reserved.
pub fn temporary_cost(name: &str) -> Option<u64> {
    name.strip_prefix("new-")?.split('-').next()?.parse().ok()
}

/// An entry's modification time is the time of its last use.
pub fn last_used(entry: &Metadata) -> u64 {
    (entry.mtime().max(0) as u64).saturating_mul(SECOND).saturating_add(entry.mtime_nsec() as u64)
}

#[derive(Debug)]
pub struct Root(pub Uninherited);

impl Root {
    pub fn open(directory: &Path, create: bool) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let name = format!("v{}-{user}", entry::VERSION);
        let path = directory.join(&name);
        if create {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = Uninherited::open(|| rustix::fs::open(&path, flags, Mode::empty()))?;
        let stat = rustix::fs::fstat(&fd)?;
        if stat.st_uid != user {
            return Err(io::Error::other(format!("its folder {name} belongs to another user")));
        }
        if stat.st_mode & 0o022 != 0 {
            let fault = format!("other users may write to its folder {name}, so delete that");
            return Err(io::Error::other(fault));
        }
        if stat.st_mode & 0o077 != 0 {
            // On a read-only disk this fails, and nothing new is written there for others to read.
            let _ = rustix::fs::fchmod(&fd, Mode::from_raw_mode(stat.st_mode & 0o700));
        }
        Ok(Self(fd))
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        // Without NONBLOCK, a named pipe in the place of an entry would hang the job.
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// A path that leads through the descriptor, for the standard library's functions.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_fd().as_raw_fd()).into()
    }

    /// The names and metadata in a folder. A file that vanishes meanwhile is left out.
    pub fn list(
        &self,
        folder: &str,
    ) -> io::Result<impl Iterator<Item = (String, Metadata)> + use<>> {
        let files = std::fs::read_dir(self.path(folder))?.flatten();
        Ok(files
            .filter_map(|file| Some((file.file_name().into_string().ok()?, file.metadata().ok()?))))
    }

    /// The functions that have a folder.
    pub fn functions(&self) -> io::Result<Vec<u128>> {
        let folders = self.list("")?.filter(|(_, found)| found.is_dir());
        Ok(folders.filter_map(|(name, _)| parse_digest(&name)).collect())
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, rustix::fs::AtFlags::empty())?)
    }

    pub fn is_deleted(&self) -> bool {
        rustix::fs::fstat(&self.0).map_or(true, |stat| stat.st_nlink == 0)
    }
}
