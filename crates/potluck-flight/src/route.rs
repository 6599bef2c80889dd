//! Decides whether this host serves an endpoint or calls it, and starts the process for that.

use std::ffi::OsString;

use potluck_core::{Error, Result};
use potluck_hub::client::{HubAddress, Sharing};
use potluck_link::Listener;

use crate::role::{Role, credentials};
use crate::{Endpoint, GatewaySupervisor, Listing, gateway, relay};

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
