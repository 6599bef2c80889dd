//! Keeps a gateway running on the endpoint's host. If it dies or stops answering, another is
//! started.

use std::ffi::OsString;
use std::time::Duration;

use potluck_cluster::rendezvous::{PeriodicTimer, delay, is_this_host};
use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Address, Connection, Link, Patience, RuntimeDir, Watchdog};

use crate::role::{Role, credentials};
use crate::wire::VERSION;
use crate::{Endpoint, Listing};

const PATIENCE: Patience = Patience {
    subject: "the gateway",
    beat: Duration::from_millis(500),
    first_beats: 10,
    later_beats: 3,
};
const ATTEMPTS: u32 = 5;

/// While this is held, the gateway runs and lists the holder's feed.
pub struct GatewaySupervisor {
    _timer: PeriodicTimer,
}

struct GatewayConfig {
    address: Address,
    command: Vec<OsString>,
    feed: Option<Listing>,
}

/// A supervisor sends its feed again and again, and each time the gateway says whether it listens.
struct GatewayLink {
    link: Link,
    watchdog: Watchdog,
}

impl GatewaySupervisor {
    /// Starts the gateway if this host is the endpoint's, and lists `feed` there.
    ///
    /// A host may match the endpoint's name and yet fail to bind its port. As in torchrun, it then
    /// acts as a client, and this returns `None`.
    pub fn if_host(
        endpoint: &Endpoint,
        hub_command: &[OsString],
        feed: Option<Listing>,
    ) -> Result<Option<Self>> {
        if !endpoint.is_host.unwrap_or_else(|| is_this_host(&endpoint.host)) {
            return Ok(None);
        }
        match Self::start(endpoint, hub_command, feed) {
            Err(error) if error.kind != ErrorKind::Cancelled => Err(error),
            Err(_) if endpoint.is_host.is_none() => Ok(None),
            Err(taken) => Err(Error::invalid(taken.message)),
            Ok(supervisor) => Ok(Some(supervisor)),
        }
    }

    /// Fails with `Cancelled` if the gateway cannot bind its port.
    fn start(endpoint: &Endpoint, hub_command: &[OsString], feed: Option<Listing>) -> Result<Self> {
        let role = Role::Gateway { endpoint: endpoint.clone(), hub_command: hub_command.into() };
        let config = GatewayConfig {
            address: Address::new(
                &RuntimeDir::default_path(),
                "gateway",
                VERSION,
                "",
                &credentials(endpoint)?,
            ),
            command: role.command(hub_command)?,
            feed,
        };
        let mut gateway = config.connect();
        for _ in 1..ATTEMPTS {
            if gateway.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
                delay(Duration::ZERO, PATIENCE.beat / 5);
                gateway = config.connect();
            }
        }
        let mut gateway = Some(gateway?);
        let check = move || {
            if gateway.as_mut().is_none_or(|gateway| gateway.check(&config.feed).is_err()) {
                gateway = config.connect().ok();
            }
        };
        Ok(Self { _timer: PeriodicTimer::start("potluck-supervisor", PATIENCE.beat, check)? })
    }
}

impl GatewayConfig {
    fn connect(&self) -> Result<GatewayLink> {
        let Connection { mut link, claim } = self.address.connect_or_start(&self.command)?;
        let mut watchdog = Watchdog::new(PATIENCE, Some(claim));
        link.introduce(&self.feed, &[])?;
        watchdog.receive::<Result<()>>(&mut link, &|| false)??;
        watchdog.process = Some(link.process()?);
        Ok(GatewayLink { link, watchdog })
    }
}

impl GatewayLink {
    fn check(&mut self, feed: &Option<Listing>) -> Result<()> {
        while self.link.receive::<Result<()>>(Some(Duration::ZERO))?.is_some() {
            self.watchdog.heard();
        }
        self.watchdog.beat(true)?;
        self.link.queue(feed)?;
        self.link.flush()
    }
}
