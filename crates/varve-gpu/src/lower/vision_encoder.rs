//! The vision encoder. Its weights are not resident: they come in parcels, which take turns with two slots.

use varve_device::{Grid, LayerNorm, Linear, Matrix, VisionEncoder};
use varve_quant::Format;

use super::dense::{Product, TILE, gemm};
use super::{Call, ROW_THREADS};
use crate::args::{Activations, Address, args};
use crate::memory::{ALIGNMENT, Bump};
use crate::modules::variant;

/// `QUERIES` and `KEYS` in the kernel.
const QUERIES: usize = 128;
const KEYS: usize = 64;

/// Something that a parcel holds.
#[derive(Clone, Copy)]
pub enum Weight<'a> {
    /// In [`Weight::format_of`].
    Matrix(&'a Matrix),
    Floats(&'a [f32]),
}

impl Weight<'_> {
    /// The vision encoder's activations have outliers that int8 would hide, so quantised weights travel as halves.
    pub fn format_of(matrix: &Matrix) -> Format {
        if matches!(matrix.format, Format::F32 | Format::Bf16) { matrix.format } else { Format::F16 }
    }

    pub fn bytes(self) -> usize {
        match self {
            Weight::Matrix(matrix) => matrix.rows * matrix.columns * Self::format_of(matrix).block_bytes(),
            Weight::Floats(values) => size_of_val(values),
        }
    }
}

/// Weights that cross PCIe together, and the calls that read them.
#[derive(Default)]
pub struct Parcel<'a> {
    /// Its slot.
    pub address: Address,
    pub bytes: usize,
    /// Each with its offset, which is the same for every image.
    pub weights: Vec<(usize, Weight<'a>)>,
    pub calls: Vec<Call>,
}

/// The calls for one image.
pub struct VisionEncoderPass<'a> {
    pub parcels: Vec<Parcel<'a>>,
    /// Where the image goes.
    pub rgb: Address,
    /// Every product in turn, and at the end the embeddings.
    pub products: Address,
    /// Scratch and slots.
    pub work_bytes: usize,
    vision_encoder: &'a VisionEncoder,
    patches: usize,
    residual: Address,
    /// Every product's input in turn.
    halves: Address,
    heads: Address,
    slots: [Address; 2],
}

impl<'a> VisionEncoderPass<'a> {
    pub fn lower(vision_encoder: &'a VisionEncoder, grid: Grid, work: Address) -> Self {
        let parcels = Self::with_slots(vision_encoder, grid, work, 0).parcels;
        Self::with_slots(
            vision_encoder,
            grid,
            work,
            parcels.iter().map(|parcel| parcel.bytes).fold(0, usize::max),
        )
    }

    /// The pass that needs the most memory.
    pub fn largest(vision_encoder: &'a VisionEncoder) -> Self {
        Self::lower(vision_encoder, Grid { rows: 1, columns: *vision_encoder.tokens.end() }, Bump::NO_GPU)
    }

    /// The bytes of all parcels.
    pub fn weight_bytes(&self) -> usize {
        self.parcels.iter().map(|parcel| parcel.bytes).sum()
    }

    fn with_slots(vision_encoder: &'a VisionEncoder, grid: Grid, work: Address, slot_bytes: usize) -> Self {
        let (cells, patches) = (grid.tokens(), grid.tokens() * VisionEncoder::CELL_PATCHES);
        let of_cells =
            [&vision_encoder.merge_in, &vision_encoder.merge_out].map(|linear| linear.bias.len().div_ceil(4));
        let of_patches = vision_encoder.blocks.iter().map(|block| block.up.bias.len());
        let widest = of_patches.chain(of_cells).fold(3 * vision_encoder.width, usize::max);
        let pixels = vision_encoder.patch.weights.columns;
        let mut room = Bump::new(work);
        let mut pass = VisionEncoderPass {
            parcels: Vec::new(),
            rgb: room.take(patches * pixels),
            products: room.words(patches * widest),
            residual: room.words(patches * vision_encoder.width),
            halves: room.take(2 * patches * widest.max(pixels)),
            heads: room.take(
                2 * patches * 3 * vision_encoder.heads * vision_encoder.head_size().next_multiple_of(16),
            ),
            slots: [room.take(slot_bytes), room.take(slot_bytes)],
            work_bytes: room.peak(),
            vision_encoder,
            patches,
        };

        pass.open_parcel();
        let buffers = [pass.rgb, pass.floats(&vision_encoder.positions), pass.halves, pass.residual];
        let args =
            args![buffers, vision_encoder.pixel_scale, vision_encoder.pixel_offset, grid.rows, grid.columns];
        pass.kernel("cut_patches", patches, args);
        pass.multiply("patches", &vision_encoder.patch, patches);
        let mut last = &vision_encoder.patch;
        for block in &vision_encoder.blocks {
            pass.open_parcel();
            pass.add_and_norm(last, &block.attention_norm);
            pass.attend(&block.qkv, grid);
            pass.multiply("vision encoder attention out", &block.output, patches);
            pass.add_and_norm(&block.output, &block.mlp_norm);
            pass.multiply("vision encoder up", &block.up, patches);
            pass.finish("gelu_tanh", &block.up, patches);
            pass.multiply("vision encoder down", &block.down, patches);
            last = &block.down;
        }
        pass.open_parcel();
        pass.add_and_norm(last, &vision_encoder.norm);
        pass.multiply("merge in", &vision_encoder.merge_in, cells);
        pass.finish("gelu", &vision_encoder.merge_in, cells);
        pass.open_parcel();
        pass.multiply("merge out", &vision_encoder.merge_out, cells);
        pass.finish("add_bias", &vision_encoder.merge_out, cells);
        pass
    }

    fn open_parcel(&mut self) {
        self.parcels.push(Parcel { address: self.slots[self.parcels.len() % 2], ..Parcel::default() });
    }

    fn parcel(&mut self) -> &mut Parcel<'a> {
        self.parcels.last_mut().expect("a pass starts by opening a parcel")
    }

    fn pack(&mut self, weight: Weight<'a>) -> Address {
        let parcel = self.parcel();
        let offset = parcel.bytes;
        parcel.weights.push((offset, weight));
        parcel.bytes += weight.bytes().next_multiple_of(ALIGNMENT);
        parcel.address + offset as u64
    }

    fn floats(&mut self, values: &'a [f32]) -> Address {
        self.pack(Weight::Floats(values))
    }

    fn kernel(&mut self, kernel: &'static str, blocks: usize, args: Vec<u8>) -> &mut Call {
        let &VisionEncoder { width, heads, epsilon, patch_side, position_side, .. } = self.vision_encoder;
        let variant = variant!(
            "vision_encoder.cu",
            WIDTH = width,
            HEADS = heads,
            EPSILON = epsilon,
            PATCH_SIDE = patch_side,
            POSITION_SIDE = position_side,
        );
        self.parcel().calls.push_mut(Call::new(variant, kernel, [blocks, 1, 1], ROW_THREADS, args))
    }

    /// From the halves to the products. Whatever reads those adds the bias.
    fn multiply(&mut self, label: &'static str, linear: &'a Linear, count: usize) {
        let Matrix { rows, columns, .. } = linear.weights;
        let x = Activations { halves: self.halves, stride: columns, ..Activations::default() };
        let weights = self.pack(Weight::Matrix(&linear.weights));
        let args = args![0u64, 0u64, weights, self.products, x, rows, rows, columns, count];
        let call =
            gemm(label, Weight::format_of(&linear.weights), Product::Dense, rows, count.div_ceil(TILE), args);
        self.parcel().calls.push(call);
    }

    fn finish(&mut self, kernel: &'static str, linear: &'a Linear, count: usize) {
        let bias = self.floats(&linear.bias);
        self.kernel(kernel, count, args![self.products, bias, self.halves, linear.bias.len()]);
    }

    fn add_and_norm(&mut self, added: &'a Linear, norm: &'a LayerNorm) {
        let vectors = [&added.bias, &norm.weight, &norm.bias].map(|vector| self.floats(vector));
        self.kernel("add_and_norm", self.patches, args![self.residual, self.products, vectors, self.halves]);
    }

    fn attend(&mut self, qkv: &'a Linear, grid: Grid) {
        let (vision_encoder, patches) = (self.vision_encoder, self.patches);
        self.multiply("vision encoder attention in", qkv, patches);
        let vectors = [&qkv.bias, &vision_encoder.frequencies].map(|vector| self.floats(vector));
        self.kernel("split_heads", patches, args![self.products, vectors, self.heads, grid.columns]);
        let call =
            self.kernel("attend_patches", patches.div_ceil(QUERIES), args![self.heads, self.halves, patches]);
        // Two tiles of keys and two of values.
        call.shared_bytes = 4 * KEYS * (2 * vision_encoder.head_size().next_multiple_of(16) + 16);
        call.grid[1] = vision_encoder.heads;
    }
}
