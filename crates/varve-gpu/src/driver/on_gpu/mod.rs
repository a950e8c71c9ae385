//! Tests that run on a GPU, real or simulated.

mod intrinsics;
mod simulator;
mod streams;

use std::sync::Arc;

use super::*;

/// A stream on the first GPU, and one test source loaded there.
struct Rig {
    context: Arc<Context>,
    stream: Stream,
    module: Module,
}

impl Rig {
    fn new(text: &str) -> Self {
        let context = Context::open(0).unwrap();
        Self::compiled_for(context.info().architecture.target(), context, text).unwrap()
    }

    fn compiled_for(target: Target, context: Arc<Context>, text: &str) -> Result<Self> {
        let binaries = CompilerChain::new(target, None)
            .try_each(|compiler| compiler.compile_all(&[source(text)], &headers(), |_, _| {}))?;
        let module = Module::load(&context, &binaries[0])?;
        Ok(Self { stream: Stream::new(&context)?, context, module })
    }

    fn upload(&self, words: &[u32]) -> Buffer {
        let buffer = Buffer::new(&self.context, size_of_val(words)).unwrap();
        self.stream.upload(buffer.address(), bytemuck::cast_slice(words)).unwrap();
        buffer
    }

    fn download(&self, buffer: &Buffer) -> Vec<u32> {
        let mut words = vec![0; buffer.len() / 4];
        self.stream.download(buffer.address(), bytemuck::cast_slice_mut(&mut words)).unwrap();
        words
    }

    fn launch(&self, kernel: &str, launch: Launch, args: &[u64]) -> Result<()> {
        self.stream.launch(&self.module.function(kernel)?, launch, bytemuck::cast_slice(args))
    }
}

const STREAMS_CU: &str = include_str!("streams.cu");

/// The `Affine` argument of streams.cu.
fn affine(from: u64, to: u64, factor: u32, offset: u32) -> [u64; 3] {
    [from, to, u64::from(factor) | u64::from(offset) << 32]
}

fn headers() -> Vec<(&'static str, &'static str)> {
    crate::kernels::FILES.iter().copied().filter(|(name, _)| name.ends_with(".cuh")).collect()
}

fn source(text: &str) -> Source {
    Source { name: "test.cu".into(), text: text.into() }
}

fn blocks(count: u32, threads: u32) -> Launch {
    Launch { grid: [count, 1, 1], threads, shared_bytes: 0, overlap: false }
}
