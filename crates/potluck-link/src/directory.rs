//! The private directory where servers listen, and the race to start one.
//!
//! A client that finds no server binds the socket itself and hands it to the server
//! that it starts. So the lock is held for microseconds, and clients that come while
//! the server boots simply queue.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};
use rustix::fs::{AtFlags, FileType, FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Location;

pub(crate) const SUFFIX: &str = ".potluck";
/// Only a stopped process holds the lock this long. Going on without it risks a second
/// server, which then finds that it has lost its address and exits.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

const MAX_OUTPUT_BYTES: usize = 2000;

/// One particular socket at an address. Its successor has another inode.
#[derive(Clone, Debug)]
pub struct SocketClaim {
    pub(crate) directory: PathBuf,
    pub(crate) file: String,
    pub(crate) inode: u64,
    /// The server's standard error, in the client that started it.
    pub(crate) stderr: Option<Arc<Uninherited>>,
    pub(crate) is_starter: bool,
}

impl SocketClaim {
    /// Whether new clients still reach this socket.
    pub fn is_held(&self) -> bool {
        rustix::fs::lstat(self.directory.join(&self.file)).is_ok_and(|s| s.st_ino == self.inode)
    }

    /// The start of what the server has written to standard error, if this client started it.
    pub fn output(&self) -> Option<String> {
        let mut bytes = [0; MAX_OUTPUT_BYTES];
        let len =
            rustix::io::pread(self.stderr.as_ref().filter(|_| self.is_starter)?, &mut bytes, 0)
                .ok()?;
        Some(String::from_utf8_lossy(&bytes[..len]).trim().into())
    }

    /// Removes the socket, unless another has replaced it.
    pub fn release(&self) {
        let _lock = RuntimeDir::at(&self.directory, false).and_then(|directory| directory.lock());
        if self.is_held() {
            let _ = std::fs::remove_file(self.directory.join(&self.file));
        }
    }
}

#[derive(Debug)]
pub struct RuntimeDir {
    pub(crate) path: PathBuf,
    fd: Uninherited,
}

impl RuntimeDir {
    /// See [`Location`].
    pub fn default_path() -> PathBuf {
        Location::find().path
    }

    /// Opens the directory, and refuses it if another user could tamper with it.
    pub fn at(path: &Path, create: bool) -> Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        if create {
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
            made.map_err(|cause| unusable(path, cause))?;
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = Uninherited::open(|| rustix::fs::open(path, flags, Mode::empty()))
            .map_err(|cause| unusable(path, cause.into()))?;
        let stat = rustix::fs::fstat(&fd).doing("inspect its directory")?;
        if stat.st_uid != rustix::process::geteuid().as_raw() {
            return Err(unusable(path, std::io::Error::other("it belongs to another user")));
        }
        if stat.st_mode & 0o022 != 0 {
            return Err(unusable(
                path,
                std::io::Error::other("others may write to it (chmod 700)"),
            ));
        }
        Ok(Self { path: path.into(), fd })
    }

    /// The names of the sockets in the directory, live or stale.
    pub(crate) fn files(&self) -> impl Iterator<Item = String> {
        let entries = std::fs::read_dir(&self.path).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| name.ends_with(SUFFIX))
    }

    pub(crate) fn connect(&self, file: &str) -> Result<Option<(Uninherited, SocketClaim)>> {
        let Some(claim) = self.claim(file) else { return Ok(None) };
        let socket = new_socket()?;
        match rustix::net::connect(&socket, &self.short_path(file)?) {
            Ok(()) => Ok(Some((socket, claim))),
            Err(Errno::NOENT | Errno::CONNREFUSED) => Ok(None),
            Err(Errno::AGAIN) => Err(Error::unavailable("the server accepts no connections")),
            Err(cause) => Err(unusable(&self.path, cause.into())),
        }
    }

    pub(crate) fn connect_or_start(
        &self,
        file: &str,
        command: &[OsString],
    ) -> Result<(Uninherited, SocketClaim)> {
        let (socket, mut claim) = self.reach(file, command)?;
        // A client that did not start the server gets an empty file too. Every client then holds
        // equally many descriptors, so that counting them shows a leak.
        if claim.stderr.is_none() {
            claim.stderr = Some(output_file()?.into());
        }
        Ok((socket, claim))
    }

    fn reach(&self, file: &str, command: &[OsString]) -> Result<(Uninherited, SocketClaim)> {
        let empty = || Error::invalid("the command of a server is empty");
        let (program, arguments) = command.split_first().ok_or_else(empty)?;
        if let Some(connection) = self.connect(file)? {
            return Ok(connection);
        }
        let lock = self.lock()?;
        if let Some(connection) = self.connect(file)? {
            return Ok(connection);
        }
        let listener = self.bind(file)?;
        drop(lock);

        let replaced = || Error::unavailable("the socket was replaced");
        let (socket, mut claim) = self.connect(file)?.ok_or_else(replaced)?;
        tracing::info!(socket = file, "starting a server");
        let mut command = Command::new(program);
        command.args(arguments).arg(&self.path).arg(file).arg(claim.inode.to_string());
        command.envs(crate::log::PATH.get().map(|path| ("POTLUCK_LOG", path)));
        run_starter(command, listener, &mut claim).inspect_err(|_| claim.release())?;
        Ok((socket, claim))
    }

    pub(crate) fn listen(&self, file: &str) -> Result<(Uninherited, SocketClaim)> {
        let socket = self.lock().and_then(|_lock| self.bind(file))?;
        let claim = self.claim(file).ok_or_else(|| Error::unavailable("the socket was removed"))?;
        Ok((socket, claim))
    }

    /// The caller holds the lock.
    fn bind(&self, file: &str) -> Result<Uninherited> {
        self.remove_stale();
        let _ = rustix::fs::unlinkat(&self.fd, file, AtFlags::empty());
        let listener = new_socket()?;
        match rustix::net::bind(&listener, &self.short_path(file)?) {
            Err(Errno::ADDRINUSE) => return Err(Error::unavailable("another server is starting")),
            bound => bound.map_err(|cause| unusable(&self.path, cause.into()))?,
        }
        let _ = rustix::fs::chmodat(&self.fd, file, Mode::RUSR | Mode::WUSR, AtFlags::empty());
        rustix::net::listen(&listener, 4096).doing("listen")?;
        Ok(listener)
    }

    /// Removes the sockets of servers that were killed.
    pub fn sweep(&self) {
        if let Ok(_lock) = self.lock() {
            self.remove_stale();
        }
    }

    fn remove_stale(&self) {
        for file in self.files() {
            if self.claim(&file).is_some() && matches!(self.connect(&file), Ok(None)) {
                let _ = rustix::fs::unlinkat(&self.fd, &file, AtFlags::empty());
            }
        }
    }

    fn claim(&self, file: &str) -> Option<SocketClaim> {
        let stat = rustix::fs::statat(&self.fd, file, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        (FileType::from_raw_mode(stat.st_mode) == FileType::Socket).then(|| SocketClaim {
            directory: self.path.clone(),
            file: file.into(),
            inode: stat.st_ino,
            stderr: None,
            is_starter: false,
        })
    }

    /// A socket's path may have 107 bytes. This one fits wherever the directory is.
    fn short_path(&self, file: &str) -> Result<SocketAddrUnix> {
        let path = format!("/proc/self/fd/{}/{file}", self.fd.as_fd().as_raw_fd());
        SocketAddrUnix::new(path).doing("name a socket")
    }

    /// Locks the directory itself, which leaves no file behind, until the result is dropped.
    fn lock(&self) -> Result<Uninherited> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let lock = Uninherited::open(|| rustix::fs::openat(&self.fd, ".", flags, Mode::empty()))
            .doing("lock its directory")?;
        let began = Instant::now();
        while rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive)
            == Err(Errno::AGAIN)
            && began.elapsed() < LOCK_PATIENCE
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(lock)
    }
}

fn unusable(path: &Path, cause: std::io::Error) -> Error {
    if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) {
        return Err::<(), _>(cause).doing("open its directory").unwrap_err();
    }
    Error::invalid(format!(
        "the directory {path:?} cannot be used: {cause}. Set POTLUCK_DIR to a local directory \
         of your own"
    ))
}

fn new_socket() -> Result<Uninherited> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Uninherited::open(|| {
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
    })
    .doing("create a socket")
}

/// Unlike a pipe, a file never blocks the server, and does not break when this process ends.
fn output_file() -> Result<Uninherited> {
    Uninherited::open(|| rustix::fs::memfd_create("stderr", MemfdFlags::CLOEXEC))
        .doing("start a server")
}

fn run_starter(mut command: Command, listener: Uninherited, claim: &mut SocketClaim) -> Result<()> {
    claim.is_starter = true;
    let stderr = claim.stderr.insert(output_file()?.into());
    let copy = |fd: &Uninherited| fd.as_fd().try_clone_to_owned().doing("start a server");
    let child = command.stdin(copy(&listener)?).stdout(Stdio::null()).stderr(copy(stderr)?).spawn();
    // While this process holds the socket, a dead server would seem to be listening.
    drop((command, listener));
    let mut child = child.doing("start a server")?;
    // A program that ignores SIGCHLD cannot wait; its first message will tell instead.
    match child.wait().ok().map(|status| status.code()) {
        None | Some(Some(0)) => Ok(()),
        Some(None) => Err(Error::unavailable("the server was killed while it started")),
        Some(Some(code)) => {
            let said = claim.output().unwrap_or_default();
            Err(Error::internal(format!("the server failed to start (status {code}): {said}")))
        }
    }
}
