//! The kernel sources, and their compilation with a model's shapes and formats as constants.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::Arc;

use varve_device::DeviceError;
use varve_quant::{Format, IQ4_LEVELS, codebooks};

use crate::driver::{self, Compiler, CompilerChain, Context, Kernel, Module, Source, Target};
use crate::{Footprint, Result};

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const HEADERS: &[(&str, &str)] = &files![
    "activations.cuh",
    "attention.cuh",
    "bytes.cuh",
    "common.cuh",
    "expert_cache.cuh",
    "formats.cuh",
    "gemm.cuh",
    "kv_formats.cuh",
    "mailbox.cuh",
    "octets.cuh",
    "operand.cuh",
    "routing.cuh",
    "select.cuh",
    "tile.cuh",
];

const SOURCES: &[(&str, &str)] = &files![
    "attention.cu",
    "candidates.cu",
    "deltanet.cu",
    "draft.cu",
    "experts.cu",
    "gemm_float.cu",
    "gemm_quantized.cu",
    "hyper.cu",
    "indexer.cu",
    "kv_stream.cu",
    "prefetch.cu",
    "project.cu",
    "residual.cu",
    "route.cu",
    "vision_encoder.cu",
];

/// A source file with the constants that it is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    pub file: &'static str,
    pub defines: Vec<(&'static str, String)>,
}

/// A value of a define.
pub trait Constant {
    fn spelling(&self) -> String;
}

macro_rules! spell {
    ($($type:ty => |$value:ident| $spelling:expr),* $(,)?) => {$(
        impl Constant for $type {
            fn spelling(&self) -> String {
                let $value = self;
                $spelling
            }
        }
    )*};
}

spell! {
    usize => |value| value.to_string(),
    bool => |value| value.to_string(),
    f32 => |value| format!("{value:e}f"),
    Format => |value| value.name().to_uppercase(),
    String => |value| value.clone(),
}

/// `variant!("file.cu", NAME = value, …)`.
macro_rules! variant {
    ($file:expr $(, $name:ident = $value:expr)* $(,)?) => {
        $crate::modules::Variant {
            file: $file,
            defines: vec![$((stringify!($name), $crate::modules::Constant::spelling(&$value))),*],
        }
    };
}
pub(crate) use variant;

/// Bytes of a format's codebook on the GPU.
pub fn codebook_bytes(format: Format) -> usize {
    4 * match format {
        Format::Iq1S | Format::Iq1M => codebooks::IQ1_GRID.len(),
        Format::Iq4Nl | Format::Iq4Xs => IQ4_LEVELS.len() / 4,
        Format::Iq2Xxs => codebooks::IQ2_XXS_GRID.len(),
        Format::Iq2Xs => codebooks::IQ2_XS_GRID.len(),
        Format::Iq2S => codebooks::IQ2_S_GRID.len(),
        Format::Iq3Xxs => codebooks::IQ3_XXS_GRID.len(),
        Format::Iq3S => codebooks::IQ3_S_GRID.len(),
        _ => 0,
    }
}

/// The codebooks in the form that `formats.cuh` describes.
fn codebook_header() -> String {
    let nibbles = |grid: &[u64], levels: [i8; 3]| -> Vec<u32> {
        let level = |byte: u8| levels.iter().take_while(|&&level| level < byte as i8).count() as u32;
        grid.iter()
            .map(|entry| entry.to_be_bytes().into_iter().fold(0, |word, byte| word << 4 | level(byte)))
            .collect()
    };
    let iq2 = |grid: &[u64]| nibbles(grid, [8, 25, 43]);
    let books = [
        ("IQ1", nibbles(&codebooks::IQ1_GRID, [-1, 0, 1])),
        ("IQ2_XXS", iq2(&codebooks::IQ2_XXS_GRID)),
        ("IQ2_XS", iq2(&codebooks::IQ2_XS_GRID)),
        ("IQ2_S", iq2(&codebooks::IQ2_S_GRID)),
        ("IQ3_XXS", codebooks::IQ3_XXS_GRID.to_vec()),
        ("IQ4", bytemuck::pod_collect_to_vec(&IQ4_LEVELS)),
        ("IQ3_S", codebooks::IQ3_S_GRID.to_vec()),
    ];
    let list = |words: &[u32]| words.iter().map(|word| format!("{word}u")).collect::<Vec<_>>().join(",");
    let mut header = String::from("#pragma once\n");
    for (name, words) in books {
        let _ = writeln!(
            header,
            "__device__ const __align__(16) unsigned {name}_CODEBOOK[] = {{{}}};",
            list(&words)
        );
    }
    header
}

fn compile(
    compiler: &Compiler,
    variants: &BTreeSet<Variant>,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> driver::Result<Vec<Vec<u8>>> {
    let codebooks = codebook_header();
    let headers = [HEADERS, &[driver::INTRINSICS, ("codebooks.cuh", &codebooks)]].concat();
    let source = |variant: &Variant| {
        let (_, text) = SOURCES.iter().find(|(name, _)| *name == variant.file).expect("an embedded source");
        // As lines of the source, a define may take parameters or contain spaces.
        let defines: String =
            variant.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        Source { name: variant.file.to_owned(), text: format!("{defines}#line 1\n{text}") }
    };
    compiler.compile_all(&variants.iter().map(source).collect::<Vec<_>>(), &headers, progress)
}

/// Compiles every kernel that a stage needs and returns the binaries. It needs no GPU.
pub fn compile_kernels(compiler: &Compiler, footprint: &Footprint) -> driver::Result<Vec<Vec<u8>>> {
    compile(compiler, &footprint.kernels.keys().cloned().collect(), &|_, _| ())
}

/// Compiles the quantized matrix-vector kernel, which nearly every model needs, and loads it if there is a `context`.
pub fn check_compiler(compiler: &Compiler, context: Option<&Arc<Context>>) -> driver::Result<()> {
    let variant = variant!(
        "project.cu",
        COLUMNS = 256,
        FORMATS = String::from("X(Q8_0)"),
        THREADS = 128,
        QUANTIZED_ROWS = 16,
        FLOAT_ROWS = 4,
        TOKENS = 1,
        REPEATS = false,
    );
    let binaries = compile(compiler, &BTreeSet::from([variant]), &|_, _| ())?;
    if let Some(context) = context {
        Module::load(context, &binaries[0])?.kernel("project")?;
    }
    Ok(())
}

/// A stage's kernels, loaded on its GPU.
pub struct Kernels {
    loaded: HashMap<Variant, Vec<(&'static str, Kernel)>>,
    /// What they were compiled to, which may be older than the GPU.
    pub target: Target,
}

impl Kernels {
    /// All kernels come from one compiler: the first with which they all compile and load.
    pub fn load(
        context: &Arc<Context>,
        compilers: &CompilerChain,
        footprint: &Footprint,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> driver::Result<Self> {
        let variants = footprint.kernels.keys().cloned().collect();
        compilers.try_each(|compiler| {
            let binaries = compile(compiler, &variants, progress)?;
            let mut loaded = HashMap::new();
            for ((variant, names), binary) in footprint.kernels.iter().zip(binaries) {
                let module = Module::load(context, &binary)?;
                let kernels = names.iter().map(|&name| Ok((name, module.kernel(name)?)));
                loaded.insert(variant.clone(), kernels.collect::<driver::Result<_>>()?);
            }
            Ok(Kernels { loaded, target: compiler.target() })
        })
    }

    pub fn get(&self, variant: &Variant, name: &str) -> Result<&Kernel> {
        let found =
            self.loaded.get(variant).and_then(|kernels| kernels.iter().find(|(other, _)| *other == name));
        found
            .map(|(_, kernel)| kernel)
            .ok_or_else(|| DeviceError::Failed(format!("kernel {name} was not compiled")))
    }
}
