//! The CUDA device: driver, run-time compilation, graphs and kernels.

pub mod driver;
