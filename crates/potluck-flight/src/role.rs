//! How a gateway or a relay is started, and which processes may use the same one.

use std::ffi::OsString;

use potluck_core::{Error, Result};
use potluck_link::Token;
use serde::{Deserialize, Serialize};

use crate::{Endpoint, Listing};

/// Which kind of server a new process is to be. This is passed on its command line. The token is
/// not, because other users can read that: it is passed in the environment.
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
