//! Keeps a gateway running on the endpoint's host. Like a hub, a gateway is disposable.

use std::ffi::OsString;
use std::time::Duration;

use potluck_cluster::rendezvous::{PeriodicTimer, delay};
use potluck_core::{ErrorKind, Result};
use potluck_link::{Address, Connection, Link, Patience, RuntimeDir, Watchdog};

use crate::route::{Role, credentials};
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
    /// Fails with `Cancelled` if the port cannot be had.
    pub(crate) fn start(
        endpoint: &Endpoint,
        hub_command: &[OsString],
        feed: Option<Listing>,
    ) -> Result<Self> {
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
