//! The values that one vector instruction works on.

pub const LANES: usize = 32;
/// The bytes that one vector instruction works on.
pub type Block = [u8; LANES];
/// A block's values, in an order that only the functions which make and take them know.
pub type Integers = [i32; LANES];
pub type Floats = [f32; LANES];
/// The weights of a sum are fixed-point numbers with this many bits after the point.
pub const WEIGHT_BITS: i32 = 22;
