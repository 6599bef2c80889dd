//! A block on its way between hosts. It is sent in chunks, so that a slow network still shows
//! signs of life. The header of each chunk is the length of the whole block (u64, little-endian).

use potluck_core::{Error, Result};
use potluck_shm::{Allocation, OwnedArena, Region, View};

/// The header of each chunk of a block of `len` bytes.
pub fn header(len: usize) -> [u8; 8] {
    (len as u64).to_le_bytes()
}

/// A block that has arrived.
#[derive(Debug)]
pub struct Body {
    pub allocation: Allocation,
    pub bytes: View,
}

/// Puts chunks together. Its memory grows with the bytes received, never with a claimed length.
#[derive(Debug)]
pub struct Assembler {
    arena: OwnedArena,
    body: Option<Body>,
    filled: usize,
}

fn malformed() -> Error {
    Error::invalid("a block is not of its stated length")
}

impl Assembler {
    pub fn new(arena: OwnedArena) -> Self {
        Self { arena, body: None, filled: 0 }
    }

    /// Takes the next chunk. After an error the connection must be closed.
    pub fn push(&mut self, header: &[u8], chunk: &[u8]) -> Result<()> {
        let len = u64::from_le_bytes(header.try_into().map_err(|_| malformed())?);
        let Body { bytes, .. } = match &mut self.body {
            Some(body) => body,
            none => {
                let allocation = self.arena.allocate(len)?;
                let bytes = self.arena.view(Region { len, ..allocation.region })?;
                none.insert(Body { allocation, bytes })
            }
        };
        if len != bytes.len() as u64 || chunk.len() > bytes.len() - self.filled {
            return Err(malformed());
        }
        bytes.prepare_part(self.filled, chunk.len());
        bytes.write(self.filled, chunk)?;
        self.filled += chunk.len();
        Ok(())
    }

    /// Ends the block, if one was begun.
    pub fn finish(&mut self) -> Result<Option<Body>> {
        let filled = std::mem::take(&mut self.filled);
        match self.body.take() {
            Some(body) if filled < body.bytes.len() => Err(malformed()),
            body => Ok(body),
        }
    }
}
