//! Pillow's costly methods with the same bits, on vector instructions.
//!
//! An [`Image`] notes crops, resizes and turns, and works out only the part that is asked for.
//! The other modules compute on [`Plane`]s. Each does its arithmetic in Pillow's types and order,
//! so no expression on floats may be simplified. `tests/images` compares them with Pillow.

pub mod affine;
mod blocks;
pub mod blur;
pub mod color;
pub mod convolve;
mod image;
pub mod jpeg;
mod lines;
mod pixels;
mod plane;
pub mod resize;
pub mod tone;
mod turn;

pub use image::Image;
pub use pixels::Pixels;
pub use plane::{Bytes, Plane, Rectangle};
pub use turn::Turn;
