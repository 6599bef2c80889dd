//! How a trainer gets to a hub, and gets rid of one that does not answer.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use potluck_cluster::rendezvous::delay;
use potluck_core::window::Cursor;
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Connection, Link, Process, RuntimeDir, SocketClaim};
use potluck_shm::Arena;

use crate::protocol::{FEED, Join, Pipeline, ToHub, ToTrainer, VERSION, Welcome};
use crate::server::serve_privately;

/// Waits are counted in beats, not measured: a trainer that was itself stopped must not
/// take the time that passed for silence.
pub const BEAT: Duration = Duration::from_millis(200);
/// A hub that is booting on a crowded machine needs longer than one that runs.
pub const BEATS_TO_WELCOME: u32 = 15;
/// A hub that leaves a ping unanswered for this many beats is replaced.
pub const SILENT_BEATS: u32 = 5;
const ATTEMPTS: u32 = 40;

/// Which feed to join, and how to start its hub.
#[derive(Clone, Debug, Default)]
pub struct Sharing {
    pub name: String,
    pub order: String,
    pub fingerprint: Vec<u8>,
    /// See [`Pipeline::parts`].
    pub parts: Vec<(String, String)>,
    pub window_bytes: u64,
    /// See [`Join::lends_only`].
    pub lends_only: bool,
    pub directory: PathBuf,
    /// The program and arguments that call [`serve`](crate::server::serve) in the background.
    pub hub_command: Vec<OsString>,
}

impl Sharing {
    fn address(&self) -> Address {
        let variant = [&VERSION.greeting(), self.order.as_bytes(), &self.fingerprint].concat();
        Address::new(FEED, &self.name, &variant)
    }

    /// Connects to the feed's hub, starting it if there is none.
    pub fn connect(&self) -> Result<Connection> {
        RuntimeDir::at(&self.directory, true)?.connect_or_start(&self.address(), &self.hub_command)
    }

    fn join(&self) -> Join {
        let Self { name: share, order, parts, window_bytes, lends_only, .. } = self.clone();
        let fingerprint = self.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}"));
        let pipeline = Pipeline { fingerprint: fingerprint.collect(), parts };
        Join { share, order, pipeline, window_bytes, lends_only, ..Join::default() }
    }

    /// How many other feeds have this name.
    pub fn namesakes(&self) -> usize {
        let Ok(directory) = RuntimeDir::at(&self.directory, false) else { return 0 };
        let (own, all) = (self.address(), directory.addresses());
        let is_live = |other| matches!(directory.connect(other), Ok(Some(_)));
        all.iter().filter(|other| own.is_namesake(other) && is_live(other)).count()
    }
}

#[derive(Clone, Debug)]
pub enum HubAddress {
    /// A hub of the trainer's own, as a thread.
    Private { window_bytes: u64 },
    /// A hub of this host.
    Shared(Sharing),
    /// A hub of another host, by way of a relay. While that cannot be reached, a private one.
    Remote {
        relay: Sharing,
        /// How long to wait for the first answer.
        join_timeout: Duration,
        /// How long the relay may take to call the other host.
        read_timeout: Duration,
    },
}

/// The part of a connection that the trainer's background thread keeps to itself.
#[derive(Debug)]
pub struct Hub {
    pub arena: Arena,
    /// `None` for a thread.
    pub process: Option<(Process, SocketClaim)>,
}

impl Hub {
    /// A stopped hub would stay behind for ever, and nothing in it is worth keeping.
    pub fn kill(&self) {
        if let Some((process, claim)) = &self.process {
            claim.release();
            process.kill();
        }
    }
}

#[derive(Debug)]
pub struct Attachment {
    pub link: Link,
    pub hub: Hub,
    pub welcome: Welcome,
}

impl HubAddress {
    /// The feed, unless it is private.
    pub fn sharing(&self) -> Option<&Sharing> {
        match self {
            Self::Private { .. } => None,
            Self::Shared(sharing) | Self::Remote { relay: sharing, .. } => Some(sharing),
        }
    }

    /// Joins the feed, starting its hub if need be. Gives up early once `cancelled`.
    pub fn attach(
        &self,
        cursor: Option<(u64, Cursor)>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Attachment> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.try_attach(cursor, cancelled) {
                Err(error)
                    if error.kind == ErrorKind::Unavailable
                        && attempts < ATTEMPTS
                        && !cancelled() =>
                {
                    delay(Duration::ZERO, Duration::from_millis(5) * attempts);
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn try_attach(
        &self,
        cursor: Option<(u64, Cursor)>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Attachment> {
        let (socket, claim, join) = match self {
            &Self::Private { window_bytes } => {
                (serve_privately()?, None, Join { window_bytes, ..Join::default() })
            }
            Self::Shared(sharing) | Self::Remote { relay: sharing, .. } => {
                let Connection { socket, claim } = sharing.connect()?;
                (socket, Some(claim), sharing.join())
            }
        };
        let join = Join { pid: std::process::id(), cursor, ..join };
        let beats_to_call = match self {
            Self::Remote { read_timeout, .. } => read_timeout.div_duration_f32(BEAT) as u32,
            _ => 0,
        };
        let mut link = Link::new(socket, VERSION)?;
        link.queue_with(&ToHub::Join(join), &[Process::current()?.as_fd()])?;
        for _ in (0..BEATS_TO_WELCOME + beats_to_call).take_while(|_| !cancelled()) {
            match link.receive(Some(BEAT))? {
                None => {}
                Some(ToTrainer::Welcome(welcome)) => {
                    let arena = Arena::attach(link.descriptor()?)?;
                    let process = Some(Process::from(link.descriptor()?)).zip(claim);
                    return Ok(Attachment { link, hub: Hub { arena, process }, welcome });
                }
                Some(ToTrainer::Refused(error)) => return Err(error),
                Some(other) => {
                    return Err(Error::internal(format!("the hub began with {other:?}")));
                }
            }
        }
        if !cancelled() {
            claim.inspect(SocketClaim::release);
        }
        Err(Error::unavailable("the hub does not answer"))
    }
}
