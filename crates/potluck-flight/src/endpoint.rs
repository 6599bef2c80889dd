//! What the user writes as `endpoint=`: `host:port`, then options in torchrun's form.

use std::path::PathBuf;
use std::time::Duration;

use potluck_cluster::rendezvous::{format_endpoint, parse_bool, parse_config, parse_endpoint};
use potluck_cluster::{Environment, FEED_PORT, auto_port, detect};
use potluck_core::{Error, Result};
use serde::{Deserialize, Serialize};

const OPTIONS: &str =
    "is_host, join_timeout, read_timeout, allow_pickle, tls_cert, tls_key, tls_ca";
const LONGEST_TIMEOUT: f64 = 86_400.0;

/// Where a feed is served, and how to get there. It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// A name or an address.
    pub host: String,
    /// The port, which is never 0.
    pub port: u16,
    /// Overrides the guess of whether this machine is `host`.
    pub is_host: Option<bool>,
    /// How long a trainer waits for its first answer before it begins on its own workers.
    pub join_timeout: Duration,
    /// How long a connection may be silent.
    pub read_timeout: Duration,
    /// Whether samples may hold any pickled object.
    pub allow_pickle: bool,
    /// The host's certificate chain.
    pub tls_cert: Option<PathBuf>,
    /// The key of that certificate.
    pub tls_key: Option<PathBuf>,
    /// The authority that other hosts trust, if it is not the certificate itself.
    pub tls_ca: Option<PathBuf>,
}

impl Endpoint {
    /// Parses `host:port,key=value,...`. The host `auto` is the leader of the job's cluster.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text).map_err(|why| Error::invalid(format!("endpoint: {why}")))
    }

    fn read(text: &str) -> Result<Self> {
        let (address, options) = text.split_once(',').unwrap_or((text, ""));
        if address.trim().is_empty() {
            return Err(Error::invalid("it must begin with host:port or auto"));
        }
        let is_auto = address.trim().eq_ignore_ascii_case("auto");
        let default_port = if is_auto { auto_port(&Environment::current())? } else { FEED_PORT };
        let (mut host, port) = parse_endpoint(address, default_port)?;
        if port == 0 {
            return Err(Error::invalid("port 0 cannot be found by other hosts"));
        }
        if host.eq_ignore_ascii_case("auto") {
            host = detect().leader()?;
        }
        let mut endpoint = Self {
            host,
            port,
            is_host: None,
            join_timeout: Duration::from_secs(30),
            read_timeout: Duration::from_secs(3),
            allow_pickle: false,
            tls_cert: None,
            tls_key: None,
            tls_ca: None,
        };
        for (key, value) in parse_config(options)? {
            let set = endpoint.set(&key.to_ascii_lowercase(), &value);
            set.map_err(|why| Error::invalid(format!("option {key:?}: {why}")))?;
        }
        Ok(endpoint)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "is_host" => self.is_host = Some(parse_bool(value)?),
            "join_timeout" => self.join_timeout = seconds(value)?,
            "read_timeout" => self.read_timeout = seconds(value)?,
            "allow_pickle" => self.allow_pickle = parse_bool(value)?,
            "tls_cert" => self.tls_cert = Some(absolute(value)?),
            "tls_key" => self.tls_key = Some(absolute(value)?),
            "tls_ca" => self.tls_ca = Some(absolute(value)?),
            "token" => return Err(Error::invalid("the token belongs in POTLUCK_TOKEN")),
            _ => return Err(Error::invalid(format!("it is not one of {OPTIONS}"))),
        }
        Ok(())
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.tls_cert.is_some() || self.tls_key.is_some() || self.tls_ca.is_some()
    }

    /// Mixes this endpoint into a feed's fingerprint. A feed that was opened without the endpoint
    /// thus has another fingerprint, and no remote peer can reach it.
    pub(crate) fn scope(&self, fingerprint: &[u8]) -> Vec<u8> {
        [fingerprint, b" served on port ", &self.port.to_be_bytes()].concat()
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&format_endpoint(&self.host, self.port))
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (1.0..=LONGEST_TIMEOUT).contains(seconds));
    let complaint = || Error::invalid(format!("{text:?} is not 1 to {LONGEST_TIMEOUT} seconds"));
    seconds.map(Duration::from_secs_f64).ok_or_else(complaint)
}

/// The path is made absolute, because the servers that read the file run in another directory.
fn absolute(text: &str) -> Result<PathBuf> {
    std::path::absolute(text).map_err(|cause| Error::invalid(format!("{text:?}: {cause}")))
}
