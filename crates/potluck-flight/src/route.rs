//! Decides whether this host serves an endpoint or calls it, and starts the process for that.

use std::ffi::OsString;

use potluck_cluster::rendezvous::is_this_host;
use potluck_core::{Error, ErrorKind, Result};
use potluck_hub::client::{HubAddress, Sharing};
use potluck_link::{Listener, Token};
use serde::{Deserialize, Serialize};

use crate::{Endpoint, GatewaySupervisor, Listing, gateway, relay};

/// What a server process is to be. It travels on the command line; the token, in the environment.
#[derive(Serialize, Deserialize)]
pub enum Role {
    Gateway { endpoint: Endpoint, hub_command: Vec<OsString> },
    Relay { endpoint: Endpoint, feed: Listing },
}

impl Role {
    /// The command that starts it, given the command that starts a hub.
    pub fn command(&self, hub_command: &[OsString]) -> Result<Vec<OsString>> {
        let role = serde_json::to_string(self).map_err(|why| Error::invalid(why.to_string()))?;
        Ok([hub_command, &[role.into()]].concat())
    }
}

/// What two processes of one host must have in common to use one gateway or one relay.
pub fn credentials(endpoint: &Endpoint) -> Result<Vec<u8>> {
    let Endpoint { host, port, tls_cert, tls_key, tls_ca, .. } = endpoint;
    let place = format!("{:?}", (host.to_lowercase(), port, tls_cert, tls_key, tls_ca));
    let purpose = format!("address {place} {}", crate::wire::version());
    Ok(Token::from_env()?.sign(purpose.as_bytes()).reveal().into())
}

/// Where a trainer finds a feed that has an endpoint. On the endpoint's host this also starts
/// the gateway, which runs for as long as the [`GatewaySupervisor`] is held.
///
/// `samples` is the length of the dataset.
pub fn route(
    endpoint: &Endpoint,
    mut sharing: Sharing,
    samples: Option<u64>,
) -> Result<(HubAddress, Option<GatewaySupervisor>)> {
    let Sharing { name, order, fingerprint, parts, window_bytes, .. } = sharing.clone();
    let feed = Listing { name, order, fingerprint, parts, window_bytes, samples };
    let listed = (!sharing.lends_only).then(|| feed.clone());
    if let Some(supervisor) = GatewaySupervisor::if_host(endpoint, &sharing.hub_command, listed)? {
        sharing.fingerprint = endpoint.scope(&sharing.fingerprint);
        return Ok((HubAddress::Shared(sharing), Some(supervisor)));
    }
    sharing.fingerprint.extend(credentials(endpoint)?);
    sharing.hub_command =
        Role::Relay { endpoint: endpoint.clone(), feed }.command(&sharing.hub_command)?;
    let Endpoint { join_timeout, read_timeout, .. } = *endpoint;
    Ok((HubAddress::Remote { relay: sharing, join_timeout, read_timeout }, None))
}

impl GatewaySupervisor {
    /// Starts the gateway if this host is the endpoint's, and lists `feed` there.
    ///
    /// As in torchrun, a host that only seems to be the endpoint's, and cannot have the port,
    /// is a client.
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
}

/// Runs the hub, gateway or relay that a trainer started as a process, until nobody needs it.
pub fn serve(arguments: &[OsString]) -> Result<()> {
    let (listener, own) = Listener::inherit(arguments)?;
    potluck_shm::keep_freed_memory();
    let role = own.first().map(|role| serde_json::from_slice(role.as_encoded_bytes()));
    match role.transpose().map_err(|why| Error::invalid(why.to_string()))? {
        None => potluck_hub::server::serve(listener),
        Some(Role::Gateway { endpoint, hub_command }) => {
            gateway::serve(listener, endpoint, hub_command)
        }
        Some(Role::Relay { endpoint, feed }) => relay::serve(listener, &endpoint, &feed),
    }
    .inspect_err(|error| tracing::error!(cause = ?error.message, "the server failed"))
}
