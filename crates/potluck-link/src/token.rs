//! The secret that admits a peer to anything that listens on a port.

use std::io::Read;

use potluck_core::{Error, Result};
use subtle::ConstantTimeEq;

const LENGTHS: std::ops::RangeInclusive<usize> = 16..=1024;

/// It has no `Display`, and its `Debug` shows nothing, so no message can carry it.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Reads `POTLUCK_TOKEN`, or else the file that `POTLUCK_TOKEN_FILE` names.
    pub fn from_env() -> Result<Self> {
        if let Some(text) = variable("POTLUCK_TOKEN") {
            return Self::new(&text.to_string_lossy(), "POTLUCK_TOKEN");
        }
        let path = variable("POTLUCK_TOKEN_FILE").ok_or_else(|| {
            Error::invalid(
                "a token is required: set POTLUCK_TOKEN, or POTLUCK_TOKEN_FILE, to the same \
                 secret at both ends. `openssl rand -hex 16` makes one",
            )
        })?;
        let source = format!("the file {path:?} (POTLUCK_TOKEN_FILE)");
        let text = std::fs::File::open(&path)
            .and_then(|file| std::io::read_to_string(file.take(2 * *LENGTHS.end() as u64)))
            .map_err(|cause| Error::invalid(format!("{source} cannot be read: {cause}")))?;
        Self::new(&text, &source)
    }

    /// Whether the user has tried to give one.
    pub fn is_in_env() -> bool {
        variable("POTLUCK_TOKEN").or_else(|| variable("POTLUCK_TOKEN_FILE")).is_some()
    }

    /// What an `authorization` header offers as a token.
    pub fn bearer(header: &[u8]) -> Option<&[u8]> {
        let (scheme, token) = header.split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
    }

    /// `source` says where the text came from, for the error.
    pub fn new(text: &str, source: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if !LENGTHS.contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            let (shortest, longest) = LENGTHS.into_inner();
            return Err(Error::invalid(format!(
                "the token in {source} must be {shortest} to {longest} ASCII characters, with no \
                 space among them"
            )));
        }
        Ok(Self(text.into()))
    }

    /// Compares in a time that does not depend on where the two differ.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }

    /// A value that only a holder of the token can derive from `purpose`, and that does not
    /// reveal the token.
    pub fn sign(&self, purpose: &[u8]) -> Self {
        let key = blake3::derive_key("potluck token", self.0.as_bytes());
        Self(blake3::keyed_hash(&key, purpose).to_hex().as_str().into())
    }

    /// The text itself, to be sent.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

impl std::fmt::Debug for Token {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Token(..)")
    }
}
