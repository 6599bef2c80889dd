//! Keeps a gateway running on the endpoint's host. Like a hub, a gateway is disposable.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use potluck_cluster::rendezvous::{PeriodicTimer, delay};
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Link, Process, RuntimeDir, SocketClaim};

use crate::route::{Role, credentials};
use crate::wire::VERSION;
use crate::{Endpoint, Listing};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A gateway that misses this many checks in a row is taken to be stopped.
const MISSED_CHECKS: u32 = 4;
const BOOT_PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 5;

/// While this is held, the gateway runs and lists the holder's feed.
pub struct GatewaySupervisor {
    _timer: PeriodicTimer,
}

struct GatewayConfig {
    directory: PathBuf,
    address: Address,
    command: Vec<OsString>,
    feed: Option<Listing>,
}

/// A supervisor sends its feed again and again, and each time the gateway says whether it listens.
struct Contact {
    link: Link,
    process: Process,
    claim: SocketClaim,
    missed: u32,
}

impl GatewaySupervisor {
    /// Fails with `Cancelled` if the port cannot be had.
    pub(crate) fn start(
        endpoint: &Endpoint,
        hub_command: &[OsString],
        feed: Option<Listing>,
    ) -> Result<Self> {
        let role = Role::Gateway { endpoint: endpoint.clone(), hub_command: hub_command.into() };
        let config = GatewayConfig {
            directory: RuntimeDir::default_path(),
            address: Address::new("gateway", "", &credentials(endpoint)?),
            command: role.command(hub_command)?,
            feed,
        };
        let mut contact = config.contact();
        for _ in 1..ATTEMPTS {
            if contact.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
                delay(Duration::ZERO, CHECK_INTERVAL / 5);
                contact = config.contact();
            }
        }
        let mut contact = Some(contact?);
        let check = move || {
            if contact.as_mut().is_none_or(|contact| contact.check(&config.feed).is_err()) {
                contact = config.contact().ok();
            }
        };
        Ok(Self { _timer: PeriodicTimer::start("potluck-supervisor", CHECK_INTERVAL, check)? })
    }
}

impl GatewayConfig {
    fn contact(&self) -> Result<Contact> {
        let directory = RuntimeDir::at(&self.directory, true)?;
        let connection = directory.connect_or_start(&self.address, &self.command)?;
        let mut link = Link::new(connection.socket, VERSION)?;
        link.queue(&self.feed)?;
        let Some(listens) = link.receive::<Result<()>>(Some(BOOT_PATIENCE))? else {
            connection.claim.release();
            return Err(Error::unavailable("the gateway does not answer"));
        };
        listens?;
        let process = link.descriptor()?.into();
        Ok(Contact { link, process, claim: connection.claim, missed: 0 })
    }
}

impl Contact {
    fn check(&mut self, feed: &Option<Listing>) -> Result<()> {
        self.missed += 1;
        while self.link.receive::<Result<()>>(Some(Duration::ZERO))?.is_some() {
            self.missed = 0;
        }
        if self.missed >= MISSED_CHECKS {
            self.claim.release();
            self.process.kill();
        }
        self.link.queue(feed)?;
        self.link.flush()
    }
}
