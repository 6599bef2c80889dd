//! A relay's shared memory, and the blocks in it that came or went over the network.

use std::rc::Rc;

use potluck_core::{Error, Result};
use potluck_hub::{Lease, Memory};
use potluck_shm::{Arena, Part, Region, View};
use rustc_hash::FxHashMap;

use crate::tunnel::Body;

/// Blocks by their serial. Whoever may still read one holds it too.
pub type Blocks = FxHashMap<u64, Rc<Lease>>;

pub struct Shelf {
    pub arena: Arena,
    memory: Memory,
    pub blocks: Blocks,
}

impl Shelf {
    pub fn new() -> Result<Self> {
        Ok(Self { arena: Arena::create()?, memory: Memory::default(), blocks: Blocks::default() })
    }

    pub fn lease(&mut self, bytes: u64) -> Result<Lease> {
        let lease = self.memory.lease(bytes)?;
        self.arena.grow(self.memory.extent())?;
        Ok(lease)
    }

    /// The first `len` bytes of a lease.
    pub fn view(&mut self, lease: &Lease, len: u64) -> Result<View> {
        self.arena.view(Region { len: len.min(lease.region.len), ..lease.region })
    }

    pub fn store(&mut self, serial: u64, body: &Body) -> Result<()> {
        let lease = self.lease(body.len())?;
        body.write_to(&self.view(&lease, body.len())?)?;
        self.blocks.insert(serial, lease.into());
        Ok(())
    }
}

/// Points parts at this host's copies, and returns those for the reader to hold.
pub fn localise(parts: &mut [Part], blocks: &Blocks) -> Result<Vec<Rc<Lease>>> {
    let localise = |part: &mut Part| {
        let lease =
            blocks.get(&part.serial).ok_or_else(|| Error::internal("a block never came"))?;
        part.block = lease.region;
        Ok(lease.clone())
    };
    parts.iter_mut().map(localise).collect()
}
