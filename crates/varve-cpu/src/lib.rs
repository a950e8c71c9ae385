//! SIMD kernels, the worker pool and the CPU device.
