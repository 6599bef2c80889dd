//! How a trainer gets to a hub, and gets rid of one that does not answer.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use potluck_core::window::Cursor;
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Link, Process, RuntimeDir, Seat};
use potluck_shm::Arena;

use crate::protocol::{DIALECT, FEED, Join, Pipeline, ToHub, ToTrainer, Welcome};
use crate::server::serve_privately;

/// Waits are counted in beats, not measured: a trainer that was itself stopped must not
/// take the time that passed for silence.
pub const BEAT: Duration = Duration::from_millis(200);
/// A hub that is booting on a crowded machine needs longer than one that runs.
const BEATS_TO_WELCOME: u32 = 15;
const ATTEMPTS: u32 = 40;

#[derive(Clone, Debug)]
pub struct Sharing {
    pub name: String,
    pub order: String,
    pub fingerprint: Vec<u8>,
    /// See [`Pipeline::parts`].
    pub parts: Vec<(String, String)>,
    pub window_bytes: u64,
    pub directory: PathBuf,
    /// The program and arguments that call [`serve`](crate::server::serve) in the background.
    pub hub_command: Vec<OsString>,
}

impl Sharing {
    fn address(&self) -> Address {
        let variant = [&DIALECT.greeting(), self.order.as_bytes(), &self.fingerprint].concat();
        Address::new(FEED, &self.name, &variant)
    }

    fn pipeline(&self) -> Pipeline {
        let fingerprint = self.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}"));
        Pipeline { fingerprint: fingerprint.collect(), parts: self.parts.clone() }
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
pub enum Venue {
    /// A hub of the trainer's own, as a thread.
    Private,
    Shared(Sharing),
}

/// The part of a connection that the trainer's background thread keeps to itself.
#[derive(Debug)]
pub struct Hub {
    pub arena: Arena,
    /// `None` for a thread.
    pub process: Option<(Process, Seat)>,
}

impl Hub {
    /// A stopped hub would stay behind for ever, and nothing in it is worth keeping.
    pub fn depose(&self) {
        if let Some((process, seat)) = &self.process {
            seat.vacate();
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

impl Venue {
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
                    let jitter = rand::random_range(0..5 * u64::from(attempts));
                    std::thread::sleep(Duration::from_millis(jitter));
                }
                outcome => return outcome,
            }
        }
    }

    fn try_attach(
        &self,
        cursor: Option<(u64, Cursor)>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Attachment> {
        let pid = std::process::id();
        let (socket, seat, join) = match self {
            Self::Private => {
                let (share, order, pipeline) = Default::default();
                (
                    serve_privately()?,
                    None,
                    Join { share, order, pipeline, window_bytes: 0, pid, cursor },
                )
            }
            Self::Shared(sharing) => {
                let [program, arguments @ ..] = &sharing.hub_command[..] else {
                    return Err(Error::invalid("the hub's command is empty"));
                };
                let mut command = Command::new(program);
                command.args(arguments);
                let directory = RuntimeDir::at(&sharing.directory, true)?;
                let connection = directory.connect_or_start(&sharing.address(), command)?;
                let Sharing { name: share, order, window_bytes, .. } = sharing.clone();
                (
                    connection.socket,
                    Some(connection.seat),
                    Join { share, order, pipeline: sharing.pipeline(), window_bytes, pid, cursor },
                )
            }
        };
        let mut link = Link::new(socket, DIALECT)?;
        link.queue_with(&ToHub::Join(join), &[Process::current()?.as_fd()])?;
        for _ in (0..BEATS_TO_WELCOME).take_while(|_| !cancelled()) {
            match link.receive(Some(BEAT))? {
                None => {}
                Some(ToTrainer::Welcome(welcome)) => {
                    let arena = Arena::attach(link.descriptor()?)?;
                    let process = Some(Process::from(link.descriptor()?)).zip(seat);
                    return Ok(Attachment { link, hub: Hub { arena, process }, welcome });
                }
                Some(ToTrainer::Refused(error)) => return Err(error),
                Some(other) => {
                    return Err(Error::internal(format!("the hub began with {other:?}")));
                }
            }
        }
        if !cancelled() {
            seat.inspect(Seat::vacate);
        }
        Err(Error::unavailable("the hub does not answer"))
    }
}
