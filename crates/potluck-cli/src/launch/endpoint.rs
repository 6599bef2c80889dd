//! Where the job's feeds meet. No port opens unless there is an endpoint, and that needs a token.

use potluck_cluster::rendezvous::{format_endpoint, parse_config, parse_endpoint};
use potluck_cluster::{AUTO_PORT, Environment, FEED_PORT, auto_port};
use potluck_core::{Error, Result};
use potluck_link::Token;

use super::ports;

const VARIABLE: &str = "POTLUCK_ENDPOINT";

/// The variables that tell the script and the lenders their endpoint. There are none if the job
/// has no endpoint, or if it keeps the one that it inherited.
pub fn variables(
    option: Option<&str>,
    has_lenders: bool,
    leader: &str,
    environment: &Environment,
) -> Result<Vec<(&'static str, String)>> {
    let is_inherited = environment.get(VARIABLE).is_some();
    if option.is_none() && !is_inherited && !has_lenders {
        return Ok(Vec::new());
    }
    let mut variables = Vec::new();
    let text = option.unwrap_or("auto");
    if !(is_inherited && is_auto(text)) {
        // Without lenders an endpoint serves only to meet other runs, so it keeps the common port.
        let common_port = auto_port(environment)?;
        let port = if has_lenders { ports::for_lenders(environment)? } else { common_port };
        let (address, options) = text.split_once(',').unwrap_or((text, ""));
        let (host, port) = match address.trim() {
            "" => return Err(Error::invalid("--endpoint needs auto or a host")),
            address if is_auto(address) => {
                // A script that says `endpoint="auto"` must end up where the lenders are.
                variables.extend((port != common_port).then(|| (AUTO_PORT, port.to_string())));
                parse_endpoint(leader, port)?
            }
            address => parse_endpoint(address, FEED_PORT)?,
        };
        let mut endpoint = format_endpoint(&host, port);
        if !parse_config(options)?.is_empty() {
            endpoint = format!("{endpoint},{options}");
        }
        variables.push((VARIABLE, endpoint));
    }
    // The token is only checked here, since the children inherit the variables that hold it.
    Token::from_env()?;
    Ok(variables)
}

fn is_auto(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("auto")
}
