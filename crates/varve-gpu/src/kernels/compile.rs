//! Compiles the variants that a stage needs, and loads them on its GPU.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::{panic, thread};

use varve_device::DeviceError;

use super::codebooks::codebook_header;
use super::{FILES, Variant, constants, project};
use crate::driver::{self, Compiler, CompilerChain, Context, Function, Module, Source, Target};

/// The driver's compiler recurses deeply on unrolled code.
const LOADER_STACK_BYTES: usize = 64 << 20;

/// Variants, each with the kernels in it that are launched, and the most dynamic shared memory of their launches.
pub type KernelSet = BTreeMap<Variant, BTreeMap<&'static str, usize>>;

/// Returns a binary for each variant, in order. It needs no GPU. `progress` gets the variants done and in all.
pub fn compile(
    compiler: &Compiler,
    kernels: &KernelSet,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> driver::Result<Vec<Vec<u8>>> {
    let codebooks = codebook_header();
    let mut headers: Vec<_> = FILES.iter().copied().filter(|(name, _)| name.ends_with(".cuh")).collect();
    headers.push(("codebooks.cuh", &codebooks));
    let sources: Vec<_> = kernels.keys().map(source).collect();
    compiler.compile_all(&sources, &headers, progress)
}

/// Changes with any edit of a kernel file.
pub fn source_hash() -> String {
    driver::hash_of(FILES.iter().map(|&(_, text)| text))[..16].to_owned()
}

fn source(variant: &Variant) -> Source {
    let (_, text) =
        FILES.iter().find(|(name, _)| *name == variant.file).expect("a kernel's file is embedded");
    // As lines of the source, unlike on the command line, a constant may contain spaces.
    let defines: String =
        variant.constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
    Source { name: variant.file.to_owned(), text: format!("{defines}#line 1\n{text}") }
}

/// Compiles the quantized matrix-vector kernel, which nearly every model needs, and loads it if there is a `context`.
pub fn check_compiler(compiler: &Compiler, context: Option<&Arc<Context>>) -> driver::Result<()> {
    let kernel = project::PROJECT;
    let constants = constants!(
        COLUMNS = 256,
        FORMATS = String::from("X(Q8_0)"),
        IS_AFFINE = false,
        THREADS = 128,
        QUANTIZED_ROWS = 16,
        TOKENS = 1,
        FLOAT_TOKENS = 1,
        HAS_TOKEN_TILES = false,
        ON_TENSOR_CORES = false,
        SEGMENT_WARPS = 1,
    );
    let kernels = KernelSet::from([(Variant { file: kernel.file, constants }, BTreeMap::new())]);
    let binaries = compile(compiler, &kernels, &|_, _| ())?;
    if let Some(context) = context {
        Module::load(context, &binaries[0])?.function(kernel.name)?;
    }
    Ok(())
}

/// A stage's kernels, loaded on its GPU.
pub struct LoadedKernels {
    functions: HashMap<Variant, Vec<Function>>,
    /// What they were compiled to, which may be older than the GPU.
    pub target: Target,
}

impl LoadedKernels {
    /// All kernels come from one compiler: the first with which they all compile and load.
    pub fn load(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        kernels: &KernelSet,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> driver::Result<Self> {
        compilers.try_each(|compiler| {
            let binaries = compile(compiler, kernels, progress)?;
            let mut functions = HashMap::new();
            let modules = load_modules(context, &binaries, compiler.target())?;
            for ((variant, names), module) in kernels.iter().zip(modules) {
                let found = names.keys().map(|name| module.function(name));
                functions.insert(variant.clone(), found.collect::<driver::Result<_>>()?);
            }
            Ok(LoadedKernels { functions, target: compiler.target() })
        })
    }

    pub fn get(&self, variant: &Variant, name: &str) -> Result<&Function, DeviceError> {
        let found =
            self.functions.get(variant).into_iter().flatten().find(|function| function.name() == name);
        found.ok_or_else(|| DeviceError::Failed(format!("kernel {name} was not compiled")))
    }
}

/// The driver compiles PTX as it loads it, which takes as long as NVRTC would. So PTX is loaded by a thread for each core.
fn load_modules(context: &Arc<Context>, binaries: &[Vec<u8>], target: Target) -> driver::Result<Vec<Module>> {
    let load = |binaries: &[Vec<u8>]| -> driver::Result<Vec<Module>> {
        binaries.iter().map(|binary| Module::load(context, binary)).collect()
    };
    if !matches!(target, Target::Ptx(_)) {
        return load(binaries);
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let start = |share| {
            thread::Builder::new().stack_size(LOADER_STACK_BYTES).spawn_scoped(scope, move || load(share))
        };
        let loaders: Vec<_> = binaries.chunks(binaries.len().div_ceil(cores).max(1)).map(start).collect();
        let mut modules = Vec::new();
        for loader in loaders {
            let loader = loader.map_err(|error| driver::Error::Thread(error.to_string()))?;
            modules.extend(loader.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(modules)
    })
}
