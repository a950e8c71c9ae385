//! Compiles a model's kernels with no GPU and writes the binaries, for `nvdisasm` or `llvm-objdump`.
//!
//! `cargo run -p varve-gpu --example kernel_binaries MODEL.gguf 90 FOLDER`, or with `gfx1100` in place of 90.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use varve_device::{StageShape, StageSpec};
use varve_gguf::Gguf;
use varve_gpu::driver::{Capability, CompilerChain, Target};
use varve_model::Model;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [model, capability, folder] = &arguments[..] else {
        return Err("expected MODEL CAPABILITY FOLDER".into());
    };
    let program = Model::load(&Gguf::open(Path::new(model))?)?.program;
    let layers = 0..program.layers.len();
    let spec =
        StageSpec { layers, sequences: 2, max_context: 8192, pages: 256, prefill_rows: 512, window: 1 };
    let (target, extension) = match capability.parse() {
        Ok(capability) => (Target::Cubin(Capability(capability)), "cubin"),
        Err(_) => (Target::CodeObject(capability.parse()?), "hsaco"),
    };
    let compilers = CompilerChain::new(target, None);
    let compiler = compilers.try_each(|compiler| Ok(compiler.clone()))?;
    let binaries = varve_gpu::compile_kernels(&compiler, StageShape::new(&program, &spec))?;
    fs::create_dir_all(folder)?;
    for (index, file) in binaries.iter().enumerate() {
        fs::write(Path::new(folder).join(format!("{index:02}.{extension}")), &file.binary)?;
        println!("{index:02} {}", file.name);
    }
    Ok(())
}
