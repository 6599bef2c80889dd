//! The two ends of a server's socket: the address that clients call, and the listener.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};
use rustix::net::SocketFlags;
use rustix::process::{Resource, Rlimit};
use serde::{Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::directory::SUFFIX;
use crate::{Link, ProtocolVersion, RuntimeDir, SocketClaim};

/// Where a server listens, and which protocol it speaks.
#[derive(Clone, Debug)]
pub struct Address {
    directory: PathBuf,
    /// The name of the socket. Users' text enters it only as a hash.
    file: String,
    version: ProtocolVersion,
}

impl Address {
    /// How long a command waits for a server's answer.
    pub const PATIENCE: Duration = Duration::from_secs(2);

    /// `kind` is a word such as `feed`; `variant` tells apart servers with one `name`. Another
    /// version of Potluck gets a server of its own, not an error.
    pub fn new(
        directory: &Path,
        kind: &str,
        version: ProtocolVersion,
        name: &str,
        variant: &[u8],
    ) -> Self {
        let variant = xxh3_128(&[&version.greeting(), variant].concat());
        let file = format!("{kind}-{:016x}-{variant:032x}{SUFFIX}", xxh3_64(name.as_bytes()));
        Self { directory: directory.into(), file, version }
    }

    /// The addresses of all servers of one kind.
    pub fn all(directory: &RuntimeDir, kind: &str, version: ProtocolVersion) -> Vec<Self> {
        let files = directory.files().filter(|file| file.split('-').next() == Some(kind));
        files.map(|file| Self { directory: directory.path.clone(), file, version }).collect()
    }

    /// Connects to the server, or returns `None` if there is none.
    pub fn connect(&self) -> Result<Option<Connection>> {
        if !self.directory.exists() {
            return Ok(None);
        }
        let connected = RuntimeDir::at(&self.directory, false)?.connect(&self.file)?;
        connected.map(|connected| self.link(connected)).transpose()
    }

    /// Connects to the server, starting it with `command` if there is none.
    ///
    /// The command calls [`Listener::inherit`]. It must put the server in the background and
    /// exit; if it fails, its standard error is the message.
    pub fn connect_or_start(&self, command: &[OsString]) -> Result<Connection> {
        self.link(RuntimeDir::at(&self.directory, true)?.connect_or_start(&self.file, command)?)
    }

    fn link(&self, (socket, claim): (Uninherited, SocketClaim)) -> Result<Connection> {
        Ok(Connection { link: Link::new(socket, self.version)?, claim })
    }

    /// Sends one request and returns its answer, or `None` if no server is there or it just left.
    /// `subject` names the server in the error if it stays silent.
    pub fn ask<A: DeserializeOwned>(
        &self,
        subject: &str,
        request: &impl Serialize,
        patience: Duration,
    ) -> Result<Option<A>> {
        let Some(Connection { mut link, .. }) = self.connect()? else { return Ok(None) };
        link.queue(request)?;
        match link.receive(Some(patience)) {
            Ok(None) => Err(Error::unavailable(format!("{subject} does not answer"))),
            Err(error) if error.kind == potluck_core::ErrorKind::Unavailable => Ok(None),
            answer => answer,
        }
    }

    /// The running servers that differ from this one only in their variant.
    pub fn namesakes(&self) -> Vec<Self> {
        let Ok(directory) = RuntimeDir::at(&self.directory, false) else { return Vec::new() };
        let is_namesake = |other: &String| {
            *other != self.file
                && other.split('-').take(2).eq(self.file.split('-').take(2))
                && matches!(directory.connect(other), Ok(Some(_)))
        };
        directory.files().filter(is_namesake).map(|file| Self { file, ..self.clone() }).collect()
    }

    /// Listens here in this process. The address must be one that nobody else uses.
    pub fn listen(&self) -> Result<Listener> {
        let (socket, claim) = RuntimeDir::at(&self.directory, true)?.listen(&self.file)?;
        Ok(Listener { socket, claim })
    }
}

#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    pub claim: SocketClaim,
}

/// A server's listening socket. Dropping it removes the socket from the directory.
#[derive(Debug)]
pub struct Listener {
    pub(crate) socket: Uninherited,
    pub(crate) claim: SocketClaim,
}

impl Listener {
    /// Reads the arguments that [`Address::connect_or_start`] added to a server's command, and
    /// takes the listening socket from standard input. Also returns the other arguments.
    pub fn inherit(arguments: &[OsString]) -> Result<(Self, &[OsString])> {
        let by_hand = || Error::invalid("a server is started by its first client");
        let [own @ .., directory, file, inode] = arguments else { return Err(by_hand()) };
        let claim = SocketClaim {
            directory: directory.into(),
            file: file.to_str().ok_or_else(by_hand)?.into(),
            inode: inode.to_str().and_then(|inode| inode.parse().ok()).ok_or_else(by_hand)?,
            stderr: None,
            is_starter: false,
        };
        let socket = Uninherited::duplicate(std::io::stdin()).doing("take the socket")?;
        let null = std::fs::File::open("/dev/null").doing("open /dev/null")?;
        rustix::stdio::dup2_stdin(null).doing("take the socket")?;
        // Each peer takes up to four descriptors, so a server asks for as many as it may have.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        potluck_shm::advise_as_server();
        tracing::info!(socket = claim.file, "listening");
        Ok((Self { socket, claim }, own))
    }

    pub(crate) fn accept(&self) -> Option<Uninherited> {
        Uninherited::open(|| rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC)).ok()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        tracing::info!(socket = self.claim.file, "closing");
        self.claim.release();
    }
}
