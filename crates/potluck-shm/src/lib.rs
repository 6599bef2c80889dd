//! Shared memory and the block layout. Apart from the bindings and the image kernels, all `unsafe`
//! code lives here.
//!
//! A server has an [`OwnedArena`] and hands out [`Region`]s of it. A writer lays a
//! [`block`] out in its region, and readers [`gather`] rows from blocks into
//! [`Buffer`]s of their own. A block's only reader may [`take`] it without a copy.

#![allow(unsafe_code)]

mod allocator;
mod arena;
pub mod block;
mod buffer;
mod bulk;
mod credentials;
mod fork;
mod gather;
mod handover;
mod os_error;
mod owned_arena;
mod region;
mod unused;

pub use allocator::{Allocation, Allocator};
pub use arena::{Arena, View};
pub use buffer::{Buffer, BufferPool, keep_freed_memory};
pub use bulk::{BULK_BYTES, copy_part};
pub use credentials::peer_uid;
pub use fork::{Uninherited, generation, no_fork};
pub use gather::{Gathered, Part, Piece, gather, take};
pub use os_error::{Doing, advise_as_server, spawn};
pub use owned_arena::OwnedArena;
pub use region::Region;
