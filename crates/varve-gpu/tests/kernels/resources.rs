//! Reads from a binary what each kernel takes of a GPU, and holds that against the GPU's limits.

use std::collections::HashMap;

use varve_gpu::CompiledFile;
use varve_gpu::driver::Compiler;

/// The ELF machine numbers of the two vendors.
const EM_CUDA: usize = 190;
const EM_AMDGPU: usize = 224;

/// What a kernel takes, or the most that it may.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Of a thread.
    pub registers: usize,
    /// A thread's stack in VRAM. A GPU allows far more than these tests, but such a kernel would crawl.
    pub spill_bytes: usize,
    /// Of a block, static and dynamic together.
    pub shared_bytes: usize,
}

pub fn is_cubin(binary: &[u8]) -> bool {
    number(binary, 18, 2) == EM_CUDA
}

pub fn check(compiler: &Compiler, files: &[CompiledFile], limits: Limits) {
    let mut most = Limits::default();
    let mut excesses = Vec::new();
    for CompiledFile { name, binary, kernels } in files {
        let uses = if is_cubin(binary) { of_cubin(binary) } else { of_code_object(binary) };
        for (&kernel, dynamic_bytes) in kernels {
            let own = Limits { shared_bytes: uses[kernel].shared_bytes + dynamic_bytes, ..uses[kernel] };
            if !(1..=limits.registers).contains(&own.registers)
                || own.spill_bytes > limits.spill_bytes
                || own.shared_bytes > limits.shared_bytes
            {
                excesses.push(format!("{kernel} takes {own:?} in {name}"));
            }
            most.registers = most.registers.max(own.registers);
            most.spill_bytes = most.spill_bytes.max(own.spill_bytes);
            most.shared_bytes = most.shared_bytes.max(own.shared_bytes);
        }
    }
    println!("{}: {} files, at most {most:?}", compiler.target(), files.len());
    assert!(excesses.is_empty(), "{compiler} passes {limits:?}:\n{}", excesses.join("\n"));
}

/// A little-endian number of `bytes` bytes.
fn number(data: &[u8], at: usize, bytes: usize) -> usize {
    data[at..at + bytes].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn text(data: &[u8]) -> &str {
    std::ffi::CStr::from_bytes_until_nul(data).unwrap().to_str().unwrap()
}

/// A kernel's static shared memory is the size of its section `.nv.shared.NAME`. The section `.nv.info` is a list of
/// attributes, each of which names a function's symbol.
fn of_cubin(elf: &[u8]) -> HashMap<String, Limits> {
    const REGISTER_COUNT: u8 = 0x2f;
    const STACK_SIZE: u8 = 0x12;
    /// The form of an attribute that is followed by data. The others have four bytes.
    const SIZED: u8 = 4;
    let header = |index: usize| &elf[number(elf, 40, 8) + 64 * index..];
    let contents = |header: &[u8]| &elf[number(header, 24, 8)..][..number(header, 32, 8)];
    let names = contents(header(number(elf, 62, 2)));
    let sections: HashMap<_, _> = (0..number(elf, 60, 2))
        .map(header)
        .map(|header| (text(&names[number(header, 0, 4)..]), header))
        .collect();
    let [symbols, strings, mut attributes] =
        [".symtab", ".strtab", ".nv.info"].map(|name| contents(sections[name]));

    let mut uses = HashMap::<String, Limits>::new();
    while let [form, attribute, ..] = *attributes {
        if form == SIZED && [REGISTER_COUNT, STACK_SIZE].contains(&attribute) {
            let name = text(&strings[number(symbols, 24 * number(attributes, 4, 4), 4)..]);
            let own = uses.entry(name.to_owned()).or_default();
            *(if attribute == STACK_SIZE { &mut own.spill_bytes } else { &mut own.registers }) =
                number(attributes, 8, 4);
            own.shared_bytes =
                sections.get(&*format!(".nv.shared.{name}")).map_or(0, |header| number(header, 32, 8));
        }
        attributes = &attributes[4 + if form == SIZED { number(attributes, 2, 2) } else { 0 }..];
    }
    uses
}

/// A note holds a MessagePack map for each kernel, in which each of these keys occurs once.
fn of_code_object(elf: &[u8]) -> HashMap<String, Limits> {
    assert_eq!(number(elf, 18, 2), EM_AMDGPU, "this is no code object: run the test outside the simulator");
    let values = |key: &str| -> Vec<&[u8]> {
        (0..elf.len()).filter_map(|at| elf[at..].strip_prefix(key.as_bytes())).collect()
    };
    let numbers = |key: &str| -> Vec<usize> {
        let decode = |value: &[u8]| match value[0] {
            small @ ..0x80 => small.into(),
            tag @ 0xcc..=0xce => {
                value[1..][..1 << (tag - 0xcc)].iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
            }
            tag => panic!("{key} has the tag {tag:#x}"),
        };
        values(key).into_iter().map(decode).collect()
    };
    let [registers, stacks, shared, waves] =
        [".vgpr_count", ".private_segment_fixed_size", ".group_segment_fixed_size", ".wavefront_size"]
            .map(numbers);
    assert!(waves.iter().all(|&lanes| lanes == 32));
    // A string of up to 31 bytes has its length in its tag.
    let names = values(".symbol")
        .into_iter()
        .map(|value| String::from_utf8_lossy(&value[1..][..usize::from(value[0] & 31)]));
    let uses =
        |at: usize| Limits { registers: registers[at], spill_bytes: stacks[at], shared_bytes: shared[at] };
    names.enumerate().map(|(at, name)| (name.trim_end_matches(".kd").to_owned(), uses(at))).collect()
}
