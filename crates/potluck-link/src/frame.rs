//! The bytes on a socket: a greeting, then length-prefixed postcard messages.
//!
//! ```text
//! "potluck\0" | version (u64) | length (u32) | message | length (u32) | message | ...
//! ```

use potluck_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAGIC: [u8; 8] = *b"potluck\0";
const PREFIX: usize = 4;

/// Identifies a protocol. Peers whose versions differ read nothing from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProtocolVersion(pub u64);

impl ProtocolVersion {
    /// The version of this release with this definition of its messages. Given the source
    /// text, it also tells apart two builds that carry one version number.
    pub const fn of(definition: &str) -> Self {
        use xxhash_rust::const_xxh3::{xxh3_64, xxh3_64_with_seed};
        let version = xxh3_64(env!("CARGO_PKG_VERSION").as_bytes());
        Self(xxh3_64_with_seed(definition.as_bytes(), version))
    }

    pub fn greeting(self) -> Vec<u8> {
        [MAGIC, self.0.to_le_bytes()].concat()
    }
}

fn too_large(len: usize) -> Error {
    Error::invalid(format!("a message of {len} bytes is over the limit of {MAX_MESSAGE_BYTES}"))
}

/// Appends one message to `out`, or leaves `out` as it was.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    let body = postcard::to_stdvec(message).map_err(|why| Error::internal(why.to_string()))?;
    if body.len() > MAX_MESSAGE_BYTES {
        return Err(too_large(body.len()));
    }
    out.extend((body.len() as u32).to_le_bytes());
    out.extend(body);
    Ok(())
}

/// Reassembles messages. Its memory grows with the bytes received, never with a claimed length.
#[derive(Debug)]
pub struct Decoder {
    awaited_greeting: Option<ProtocolVersion>,
    bytes: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    pub fn new(version: ProtocolVersion) -> Self {
        Self { awaited_greeting: Some(version), bytes: Vec::new(), consumed: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.consumed > 0 {
            self.bytes.drain(..std::mem::take(&mut self.consumed));
            self.bytes.shrink_to(self.bytes.len().max(1 << 20));
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// The next whole message. After an error the connection must be closed.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if let Some(version) = self.awaited_greeting {
            let greeting = version.greeting();
            let seen = self.bytes.len().min(greeting.len());
            if self.bytes[..seen] != greeting[..seen] {
                return Err(Error::invalid("the peer is not this version of Potluck"));
            }
            if seen < greeting.len() {
                return Ok(None);
            }
            (self.awaited_greeting, self.consumed) = (None, seen);
        }
        let Some((prefix, rest)) = self.bytes[self.consumed..].split_first_chunk::<PREFIX>() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(too_large(len));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        self.consumed += PREFIX + len;
        match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(Some(message)),
            Ok(_) => Err(Error::invalid("malformed message: it has trailing bytes")),
            Err(why) => Err(Error::invalid(format!("malformed message: {why}"))),
        }
    }
}
