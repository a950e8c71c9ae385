//! The formats in which weights are stored, and the arithmetic that every back end does with them.
//!
//! [`Format`] names a layout, [`unpack_group`] reads any quantized one, [`decode`] gives floats, and
//! [`exact`] specifies products with them. This crate is the plain reference: it knows no files and no
//! devices, and nothing in it is tuned for speed.

pub mod codebooks;
mod decode;
mod encode;
pub mod exact;
mod format;
mod grid;
mod group;
mod matrix;
mod random;

pub use decode::decode;
pub use encode::encode_q8_0;
pub use format::Format;
pub use group::{GROUP_VALUES, Group, IQ4_LEVELS, MXFP4_LEVELS, NVFP4_UNIT, even_signs, unpack_group};
pub use matrix::MatrixView;
pub use random::{random_blocks, random_values};
