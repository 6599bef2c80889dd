//! How a trainer gets to a hub, and gets rid of one that does not answer.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use potluck_cluster::rendezvous::delay;
use potluck_core::window::Cursor;
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Connection, Link, Patience, RuntimeDir, Watchdog};
use potluck_shm::Arena;

use super::losses::Losses;
use super::neighbours;
use super::status::status_at;
use crate::protocol::{
    FEED, Join, Pipeline, Profile, ToHub, ToTrainer, UNSHARED, VERSION, Welcome,
};
use crate::server::{PrivateMemory, serve_privately};

/// A training loop waits no longer than this for the status of a hub.
const NEIGHBOUR_PATIENCE: Duration = Duration::from_millis(100);
/// How often a trainer pings its hub while it waits, and reports how its loop is doing.
pub const BEAT: Duration = Duration::from_millis(200);
/// A hub that is booting on a crowded machine needs longer than one that runs.
pub const HUB_PATIENCE: Patience =
    Patience { subject: "the hub", beat: BEAT, first_beats: 15, later_beats: 4 };
/// How often a hub may fail to welcome a trainer.
pub(super) const ATTEMPTS: u32 = 40;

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
    /// See [`Join::job`].
    pub job: u64,
    pub profile: Profile,
    pub directory: PathBuf,
    /// The program and arguments that call [`serve`](crate::server::serve) in the background.
    pub hub_command: Vec<OsString>,
}

impl Sharing {
    fn address(&self) -> Address {
        let variant = [self.order.as_bytes(), &self.fingerprint].concat();
        Address::new(&self.directory, FEED, VERSION, &self.name, &variant)
    }

    /// Connects to the feed's hub, starting it if there is none.
    pub fn connect(&self) -> Result<Connection> {
        self.address().connect_or_start(&self.hub_command)
    }

    fn join(&self) -> Join {
        let Self { name: share, order, parts, window_bytes, lends_only, job, profile, .. } =
            self.clone();
        let fingerprint = self.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}"));
        let pipeline = Pipeline { fingerprint: fingerprint.collect(), parts };
        Join { share, order, pipeline, window_bytes, lends_only, job, profile, ..Join::default() }
    }

    /// Why this process shares nothing with the other jobs that use its feed's name, if it has
    /// such neighbours. Its own job has so many `ranks`.
    pub fn why_alone(&self, ranks: usize) -> Option<String> {
        let status = |address: &Address| status_at(address, NEIGHBOUR_PATIENCE)?.ok();
        let own = self.address();
        let mut all: Vec<_> = own.namesakes().iter().filter_map(status).collect();
        all.push(status(&own)?);
        neighbours::why_alone(ranks, all.last()?, &all)
    }

    pub fn why_stream_has_no_hits(&self, expects_hits: bool) -> Option<String> {
        let feed = status_at(&self.address(), NEIGHBOUR_PATIENCE)?.ok()?;
        neighbours::why_stream_has_no_hits(&feed, self.job, expects_hits)
    }

    pub fn why_loaders_have_no_hits(&self) -> Option<String> {
        neighbours::why_loaders_have_no_hits(&status_at(&self.address(), NEIGHBOUR_PATIENCE)?.ok()?)
    }
}

#[derive(Clone, Debug)]
pub enum HubAddress {
    /// A hub of the trainer's own, as a thread.
    Private { window_bytes: u64, profile: Profile },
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
    pub private: Option<PrivateMemory>,
    pub watchdog: Watchdog,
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
    pub(super) fn attach(
        &self,
        cursor: Option<(u64, Cursor)>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Attachment> {
        let losses = Losses::new(ATTEMPTS);
        loop {
            match self.try_attach(cursor, cancelled, &losses) {
                Err(error) if error.kind == ErrorKind::Unavailable && !cancelled() => {
                    let attempts = losses.count(&error)?;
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
        losses: &Losses,
    ) -> Result<Attachment> {
        let mut patience = HUB_PATIENCE;
        if let Self::Remote { read_timeout, .. } = self {
            let beats_to_dial = read_timeout.div_duration_f32(BEAT) as u32;
            patience.first_beats = patience.first_beats.saturating_add(beats_to_dial);
        }
        let (mut link, claim, private, join) = match self {
            Self::Private { window_bytes, profile } => {
                // A thread cannot be stopped by itself, nor be killed, so it is never given up.
                (patience.first_beats, patience.later_beats) = (u32::MAX, u32::MAX);
                let id: u32 = rand::random();
                let directory = RuntimeDir::default_path();
                let address = Address::new(&directory, UNSHARED, VERSION, "", &id.to_le_bytes());
                let (socket, memory) = serve_privately(address)?;
                let link = Link::new(socket, VERSION)?;
                let pipeline = Pipeline { fingerprint: format!("{id:08x}"), parts: Vec::new() };
                let profile = Profile { is_audited: false, ..profile.clone() };
                let window_bytes = *window_bytes;
                (
                    link,
                    None,
                    Some(memory),
                    Join { window_bytes, pipeline, profile, ..Join::default() },
                )
            }
            Self::Shared(sharing) | Self::Remote { relay: sharing, .. } => {
                let Connection { link, claim } = sharing.connect()?;
                (link, Some(claim), None, sharing.join())
            }
        };
        link.introduce(&ToHub::Join(Join { pid: std::process::id(), cursor, ..join }), &[])?;
        let mut watchdog = Watchdog::new(patience, claim);
        match watchdog.receive(&mut link, cancelled).inspect_err(|_| losses.look_at(&watchdog))? {
            ToTrainer::Welcome(welcome) => {
                watchdog.process = Some(link.process()?);
                let arena = Arena::attach(link.descriptor()?)?;
                Ok(Attachment { link, hub: Hub { arena, private, watchdog }, welcome })
            }
            ToTrainer::Refused(error) => Err(error),
            other => Err(Error::internal(format!("the hub began with {other:?}"))),
        }
    }
}
