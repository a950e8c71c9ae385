//! One kernel launch, described without a GPU.

use crate::kernels::{Argument, Constants, Kernel, TooLarge, Variant};

#[derive(Clone, Debug)]
pub struct Call {
    pub variant: Variant,
    pub kernel: &'static str,
    /// What it works on, for profiles.
    pub label: &'static str,
    /// The dense weights that it reads, for profiles.
    pub weight_bytes: usize,
    pub grid: [usize; 3],
    pub threads: usize,
    /// Dynamic shared memory of a block.
    pub shared_bytes: usize,
    /// Whether each block keeps its SM busy, so that the blocks must be spread evenly over the SMs.
    pub is_spread: bool,
    /// An error is reported when the call is launched.
    pub args: Result<Vec<u8>, TooLarge>,
    pub order: Order,
}

/// A decode graph is a chain of calls, with one side branch on which experts are prefetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// On the chain, after the call before it.
    Main,
    /// On the branch, after the chain's calls so far and the branch's own. The chain does not wait for it.
    Branch,
    /// On the chain, and also after the branch's latest call of this kernel.
    AfterBranch(&'static str),
}

impl Call {
    pub fn new<A: Argument>(
        kernel: Kernel<A>,
        constants: Constants,
        grid: [usize; 3],
        threads: usize,
        args: A,
    ) -> Self {
        Call {
            variant: Variant { file: kernel.file, constants },
            kernel: kernel.name,
            label: "",
            weight_bytes: 0,
            grid,
            threads,
            shared_bytes: 0,
            is_spread: false,
            args: args.to_bytes(),
            order: Order::Main,
        }
    }
}
