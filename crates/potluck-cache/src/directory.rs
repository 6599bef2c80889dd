//! The folder that holds one user's entries, and the names in it.
//!
//! ```text
//! DIRECTORY/v2-UID/ledger
//!                  FUNCTION/about         the function's name and an outline of its settings
//!                           overflows     there if the function's last entry found no room
//!                           NUMBER.pack   entries
//!                           NUMBER.index  where in the pack they are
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
use rustix::fs::{Mode, OFlags, Timespec, Timestamps};

use crate::{SECOND, entry};

pub const LEDGER: &str = "ledger";
pub const ABOUT: &str = "about";
pub const OVERFLOWS: &str = "overflows";
pub const BLOCK: u64 = 4096;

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

pub fn name_in(function: u128, name: &str) -> String {
    format!("{function:032x}/{name}")
}

pub fn parse_digest(name: &str) -> Option<u128> {
    u128::from_str_radix(name, 16).ok().filter(|&digest| folder_name(digest) == name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackName {
    pub function: u128,
    /// The time at which the pack was made.
    pub number: u64,
}

impl PackName {
    /// The pack that a file in the function's folder belongs to, if the file has this extension.
    pub fn parse(function: u128, file: &str, extension: &str) -> Option<Self> {
        let number = file.strip_suffix(extension)?.parse().ok()?;
        (format!("{number}{extension}") == file).then_some(Self { function, number })
    }

    pub fn pack(self) -> String {
        format!("{:032x}/{}.pack", self.function, self.number)
    }

    pub fn index(self) -> String {
        format!("{:032x}/{}.index", self.function, self.number)
    }
}

pub fn modified(file: &Metadata) -> u64 {
    (file.mtime().max(0) as u64).saturating_mul(SECOND).saturating_add(file.mtime_nsec() as u64)
}

pub fn timestamps(time: u64) -> Timestamps {
    let time = Timespec { tv_sec: (time / SECOND) as _, tv_nsec: (time % SECOND) as _ };
    Timestamps { last_access: time, last_modification: time }
}

fn root_name(version: u32) -> String {
    format!("v{version}-{}", rustix::process::geteuid().as_raw())
}

/// The folders in which earlier releases kept this user's entries. They are never read.
pub fn old_folders(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folders = (1..entry::VERSION).map(|version| directory.join(root_name(version)));
    folders.filter(move |it| it.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == user))
}

/// Deletes a folder, in which a job may be adding files or deleting them meanwhile.
pub fn remove_folder(path: &Path) -> io::Result<()> {
    std::fs::remove_dir_all(path).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::DirectoryNotEmpty => Ok(()),
        _ => Err(error),
    })
}

#[derive(Debug)]
pub struct Root(pub Uninherited);

impl Root {
    pub fn open(directory: &Path, create: bool) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let name = root_name(entry::VERSION);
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
        // Without NONBLOCK, a named pipe in the place of a file would hang the job.
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Opens a file that will be locked, which a forked child must therefore not keep.
    pub fn hold_file(&self, name: &str, flags: OFlags) -> io::Result<Uninherited> {
        Uninherited::open(|| self.open_file(name, flags).map(Into::into))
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

    /// Deletes a pack, and its function's folder if no other pack is in it.
    pub fn remove_pack(&self, name: PackName) {
        let _ = self.remove(&name.index());
        let _ = self.remove(&name.pack());
        let folder = folder_name(name.function);
        if self.list(&folder).is_ok_and(|mut files| !files.any(|(it, _)| it.ends_with(".pack"))) {
            let _ = remove_folder(&self.path(&folder));
        }
    }

    /// Whether only this machine can delete the files. On a network file system another can, and a
    /// process that has one of them mapped is then killed.
    pub fn is_local(&self) -> bool {
        // These are ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, tmpfs, ramfs and overlayfs.
        const LOCAL: [u32; 9] = [
            0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E, 0x01021994,
            0x858458F6, 0x794C7630,
        ];
        rustix::fs::fstatfs(&self.0).is_ok_and(|disk| LOCAL.contains(&(disk.f_type as u32)))
    }

    pub fn is_deleted(&self) -> bool {
        rustix::fs::fstat(&self.0).map_or(true, |stat| stat.st_nlink == 0)
    }
}
