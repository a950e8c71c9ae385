//! Each op on every back end against a scalar reference, and every kernel through the real compiler.

mod ops;
mod real_nvrtc;
mod reference;
mod rig;
mod shapes;
mod slots;
