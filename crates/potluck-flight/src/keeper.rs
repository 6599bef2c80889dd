//! Keeps a gateway running on the endpoint's host. Like a hub, a gateway is disposable.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use potluck_cluster::rendezvous::{PeriodicTimer, delay};
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Link, Process, RuntimeDir, Seat};

use crate::route::{Role, credentials};
use crate::wire::DIALECT;
use crate::{Endpoint, Listing};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A gateway that misses this many checks in a row is taken to be stopped.
const MISSED_CHECKS: u32 = 4;
const BOOT_PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 5;

/// While this is held, the gateway runs and lists the holder's feed.
pub struct Keeper {
    _timer: PeriodicTimer,
}

struct Charge {
    directory: PathBuf,
    address: Address,
    command: Vec<OsString>,
    feed: Option<Listing>,
}

/// A keeper sends its feed again and again, and each time the gateway says whether it listens.
struct Contact {
    link: Link,
    process: Process,
    seat: Seat,
    missed: u32,
}

impl Keeper {
    /// Fails with `Cancelled` if the port cannot be had.
    pub(crate) fn start(
        endpoint: &Endpoint,
        hub_command: &[OsString],
        feed: Option<Listing>,
    ) -> Result<Self> {
        let role = Role::Gateway { endpoint: endpoint.clone(), hub_command: hub_command.into() };
        let charge = Charge {
            directory: RuntimeDir::default_path(),
            address: Address::new("gateway", "", &credentials(endpoint)?),
            command: role.command(hub_command)?,
            feed,
        };
        let mut contact = charge.contact();
        for _ in 1..ATTEMPTS {
            if contact.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
                delay(Duration::ZERO, CHECK_INTERVAL / 5);
                contact = charge.contact();
            }
        }
        let mut contact = Some(contact?);
        let check = move || {
            if contact.as_mut().is_none_or(|contact| contact.check(&charge.feed).is_err()) {
                contact = charge.contact().ok();
            }
        };
        Ok(Self { _timer: PeriodicTimer::start("potluck-keeper", CHECK_INTERVAL, check)? })
    }
}

impl Charge {
    fn contact(&self) -> Result<Contact> {
        let directory = RuntimeDir::at(&self.directory, true)?;
        let connection = directory.connect_or_start(&self.address, &self.command)?;
        let mut link = Link::new(connection.socket, DIALECT)?;
        link.queue(&self.feed)?;
        let Some(listens) = link.receive::<Result<()>>(Some(BOOT_PATIENCE))? else {
            connection.seat.vacate();
            return Err(Error::unavailable("the gateway does not answer"));
        };
        listens?;
        let process = link.descriptor()?.into();
        Ok(Contact { link, process, seat: connection.seat, missed: 0 })
    }
}

impl Contact {
    fn check(&mut self, feed: &Option<Listing>) -> Result<()> {
        self.missed += 1;
        while self.link.receive::<Result<()>>(Some(Duration::ZERO))?.is_some() {
            self.missed = 0;
        }
        if self.missed >= MISSED_CHECKS {
            self.seat.vacate();
            self.process.kill();
        }
        self.link.queue(feed)?;
        self.link.flush()
    }
}
