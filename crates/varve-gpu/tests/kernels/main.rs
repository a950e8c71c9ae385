//! Each op on every back end against a scalar reference, and every kernel through the real compilers.

mod ops;
mod real_hip;
mod real_nvrtc;
mod reference;
mod resources;
mod rig;
mod shapes;
mod slots;
