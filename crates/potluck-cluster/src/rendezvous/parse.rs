use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use potluck_core::{Error, Result};

use crate::quoted;

/// The longest name that DNS can carry, with its final dot.
const MAX_HOST_BYTES: usize = 254;

/// Reads `key=value,key=value`. Both sides are trimmed, and the last duplicate wins.
pub fn parse_config(text: &str) -> Result<BTreeMap<String, String>> {
    if text.trim().is_empty() {
        return Ok(BTreeMap::new());
    }
    // Values may be secret, so no message repeats one.
    let option = |option: &str| {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match (key.trim(), value.trim()) {
            ("", _) => Err(Error::invalid(
                "an option has no name; the form is <key1>=<value1>,...,<keyN>=<valueN>",
            )),
            (key, "") => Err(Error::invalid(format!("the option {} has no value", quoted(key)))),
            (key, value) => Ok((key.to_owned(), value.to_owned())),
        }
    };
    text.split(',').map(option).collect()
}

/// Reads 1, true, t, yes or y, or one of their opposites, in any letter case.
pub fn parse_bool(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" => Ok(true),
        "0" | "false" | "f" | "no" | "n" => Ok(false),
        _ => Err(Error::invalid(format!("{} is neither true nor false", quoted(text)))),
    }
}

/// The number that one to five ASCII digits spell, which may be too large for a port.
pub fn parse_port(text: &str) -> Option<u32> {
    let is_digits = text.len() <= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_digits)
}

/// Splits `host[:port]`. Blank text means `localhost`. An IPv6 host comes back without brackets.
pub fn parse_endpoint(text: &str, default_port: u16) -> Result<(String, u16)> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(("localhost".into(), default_port));
    }
    let is_bare_address = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !is_bare_address => (host, Some(port)),
        _ => (text, None),
    };
    let wrong = |part, rule| {
        Error::invalid(format!("the {part} of the endpoint {} must be {rule}", quoted(text)))
    };
    let host = parse_host(host).map_err(|_| wrong("host", "a name or an IP address"))?;
    let port = port.map_or(Some(default_port), |port| parse_port(port)?.try_into().ok());
    Ok((host, port.ok_or_else(|| wrong("port", "a number from 0 to 65535"))?))
}

/// The text that [`parse_endpoint`] reads back.
pub fn format_endpoint(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) fn parse_host(text: &str) -> Result<String> {
    let bare = without_brackets(text);
    let is_name = (1..=MAX_HOST_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_name || bare.parse::<Ipv6Addr>().is_ok() {
        return Ok(bare.into());
    }
    Err(Error::invalid(format!("{} is not a host name or an IP address", quoted(text))))
}

pub(super) fn without_brackets(text: &str) -> &str {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text)
}
