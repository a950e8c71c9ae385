//! Kernel arguments, laid out as the C++ compiler lays out the structs in `kernels/`.

/// An address as the GPU sees it; 0 is null.
pub type Address = u64;

/// A field of an argument struct. An [`Address`] is a pointer; a `usize` or a `bool` is a `u32`.
pub trait Argument {
    fn append_to(&self, bytes: &mut Vec<u8>);
}

fn append_aligned<const N: usize>(bytes: &mut Vec<u8>, value: [u8; N]) {
    bytes.resize(bytes.len().next_multiple_of(N), 0);
    bytes.extend(value);
}

impl Argument for Address {
    fn append_to(&self, bytes: &mut Vec<u8>) {
        append_aligned(bytes, self.to_ne_bytes());
    }
}

impl Argument for usize {
    fn append_to(&self, bytes: &mut Vec<u8>) {
        append_aligned(bytes, (*self as u32).to_ne_bytes());
    }
}

impl Argument for bool {
    fn append_to(&self, bytes: &mut Vec<u8>) {
        usize::from(*self).append_to(bytes);
    }
}

impl Argument for f32 {
    fn append_to(&self, bytes: &mut Vec<u8>) {
        append_aligned(bytes, self.to_ne_bytes());
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn append_to(&self, bytes: &mut Vec<u8>) {
        self.iter().for_each(|item| item.append_to(bytes));
    }
}

/// Appends a struct that holds a pointer, and so starts and ends on a multiple of 8.
pub fn append_struct(bytes: &mut Vec<u8>, fields: &[&dyn Argument]) {
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    fields.iter().for_each(|field| field.append_to(bytes));
    bytes.resize(bytes.len().next_multiple_of(8), 0);
}

/// A kernel's argument struct from its fields in order, after the `stamp` that every one starts with.
macro_rules! args {
    ($($field:expr),* $(,)?) => {{
        let mut bytes = Vec::new();
        $crate::args::append_struct(&mut bytes, &[&0u64, $(&$field),*]);
        bytes
    }};
}
pub(crate) use args;

/// Declares the twin of a C++ struct of the same name.
macro_rules! mirror {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name { $(pub $field: $type),* }

        impl Argument for $name {
            fn append_to(&self, bytes: &mut Vec<u8>) {
                append_struct(bytes, &[$(&self.$field),*]);
            }
        }
    )*};
}

mirror! {
    struct Activations { values: Address, halves: Address, quants: Address, scales: Address, stride: usize }
    struct Output { values: Address, stream_weights: Address, stride: usize, streams: usize, scale: f32 }
    struct Part { weights: Address, output: Output, format: usize, rows: usize, first_block: usize }
    struct History { ring: Address, width: usize, length: usize }
    struct PageTable { pages: Address, stride: usize }
    struct CacheTable { slot_of: Address, heat: Address, host_address: Address, owner: Address, slot_address: Address }
    struct Streaming { host_pages: Address, slot_of: Address, clock: Address, placed: Address, fetches: Address, counts: Address, host_offset: usize, slots: usize }
    struct Mailbox { header: Address, misses: Address, inputs: Address }
}

/// The address of 32-bit word `index` of an array.
pub fn word(array: Address, index: usize) -> Address {
    array + 4 * index as u64
}

impl Activations {
    /// The same activations without their first `rows` rows.
    pub fn skip(self, rows: usize) -> Self {
        let values = (rows * self.stride) as u64;
        let advance = |address: Address, bytes: u64| if address == 0 { 0 } else { address + bytes };
        Activations {
            values: advance(self.values, 4 * values),
            halves: advance(self.halves, 2 * values),
            quants: advance(self.quants, values),
            scales: advance(self.scales, values / 4),
            stride: self.stride,
        }
    }
}

impl Output {
    /// Stores the products in rows of `stride` values.
    pub fn stored(values: Address, stride: usize) -> Self {
        Output { values, stream_weights: 0, stride, streams: 0, scale: 1.0 }
    }
}

/// The twin of `Row` in `common.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Row {
    pub slot: u32,
    pub index: u32,
    pub offset: u32,
    pub run_rows: u32,
    pub drafts: u32,
    pub accepted: u32,
    pub position: [u32; 3],
    pub block_position: [u32; 3],
}

/// The twin of `ExpertJob` in `activations.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct ExpertJob {
    pub weights: Address,
    pub fill: Address,
    pub first: u32,
    pub uses: u32,
}
