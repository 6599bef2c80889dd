//! Which blocks one relay holds, so that none is sent to it twice.

use potluck_core::Result;
use potluck_core::window::Window;
use potluck_shm::{Arena, Part};
use rustc_hash::FxHashSet;

use crate::tunnel::Tunnel;
use crate::wire::{Down, Up};

/// What a block costs the relay beyond its bytes.
const BLOCK_OVERHEAD: u64 = 256;

/// The relay keeps as many bytes as the feed's window does.
pub struct Mirror {
    held: FxHashSet<u64>,
    order: Window<u64>,
    evicted: Vec<u64>,
}

impl Mirror {
    pub fn new(window_bytes: u64) -> Self {
        Self { held: FxHashSet::default(), order: Window::new(window_bytes), evicted: Vec::new() }
    }

    /// Notes that the relay has a block. Returns false if that was known already.
    pub fn add(&mut self, serial: u64, bytes: u64) -> bool {
        let is_new = self.held.insert(serial);
        if is_new {
            self.evicted.extend(self.order.push(serial, bytes + BLOCK_OVERHEAD));
        }
        is_new
    }

    /// Sends whichever of these blocks the relay lacks.
    pub fn supply(
        &mut self,
        parts: &[Part],
        arena: &mut Arena,
        tunnel: &Tunnel<Down, Up>,
    ) -> Result<()> {
        for part in parts {
            if part.block.len > 0 && self.add(part.serial, part.block.len) {
                tunnel.send_with(&Down::Block(part.serial), &arena.view(part.block)?)?;
            }
        }
        Ok(())
    }

    /// Keeps only the newest `bytes`.
    pub fn shrink(&mut self, bytes: u64) {
        self.evicted.extend(self.order.shrink(self.order.end(), bytes));
    }

    /// Tells the relay to drop the blocks that no longer fit. Do not call this between
    /// [`supply`](Self::supply) and the message that refers to those blocks.
    pub fn trim(&mut self, tunnel: &Tunnel<Down, Up>) -> Result<()> {
        for serial in self.evicted.drain(..) {
            self.held.remove(&serial);
            tunnel.send(&Down::Forget(serial))?;
        }
        Ok(())
    }
}
