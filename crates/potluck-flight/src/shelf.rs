//! The shared memory at one end of a tunnel. Blocks are written into it as they arrive, and a
//! relay's trainers read them there.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use potluck_core::Result;
use potluck_hub::{Lease, Memory};
use potluck_shm::{Arena, Doing, Region, Uninherited, View};

#[derive(Clone)]
pub struct Shelf {
    arena: Arc<Mutex<Arena>>,
    memory: Memory,
}

impl Shelf {
    pub fn new() -> Result<Self> {
        Ok(Self { arena: Arc::new(Arena::create()?.into()), memory: Memory::default() })
    }

    pub fn file(&self) -> Result<Uninherited> {
        Uninherited::duplicate(self.arena().as_fd()).doing("copy a descriptor")
    }

    pub fn lease(&self, bytes: u64) -> Result<Lease> {
        let lease = self.memory.lease(bytes)?;
        self.arena().grow(self.memory.extent())?;
        Ok(lease)
    }

    /// The first `len` bytes of a lease.
    pub fn view(&self, lease: &Lease, len: u64) -> Result<View> {
        self.arena().view(Region { len: len.min(lease.region.len), ..lease.region })
    }

    fn arena(&self) -> MutexGuard<'_, Arena> {
        self.arena.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
