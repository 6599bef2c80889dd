//! Where the job's feeds meet. No port opens unless there is an endpoint, and that needs a token.

use potluck_cluster::rendezvous::{format_endpoint, parse_config, parse_endpoint};
use potluck_cluster::{Environment, FEED_PORT};
use potluck_core::{Error, Result};
use potluck_link::Token;

pub const VARIABLE: &str = "POTLUCK_ENDPOINT";

/// The value to give [`VARIABLE`], or none to leave it as it is.
pub fn choose(
    option: Option<&str>,
    has_lenders: bool,
    leader: &str,
    environment: &Environment,
) -> Result<Option<String>> {
    let inherited = environment.get(VARIABLE);
    let chosen = match (option, inherited) {
        (None, None) if !has_lenders => return Ok(None),
        (None, Some(_)) => None,
        (Some(option), Some(_)) if is_auto(option) => None,
        (option, _) => Some(spelled_out(option.unwrap_or("auto"), leader)?),
    };
    // Only checked here: the children inherit the variables.
    Token::from_env()?;
    Ok(chosen)
}

fn is_auto(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("auto")
}

fn spelled_out(text: &str, leader: &str) -> Result<String> {
    let (address, options) = text.split_once(',').unwrap_or((text, ""));
    if address.trim().is_empty() {
        return Err(Error::invalid("--endpoint needs auto or a host"));
    }
    let (host, port) = parse_endpoint(if is_auto(address) { leader } else { address }, FEED_PORT)?;
    let address = format_endpoint(&host, port);
    Ok(if parse_config(options)?.is_empty() { address } else { format!("{address},{options}") })
}
