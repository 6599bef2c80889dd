//! Shared memory and the block layout.
