//! The vision encoder. Its weights stay in RAM. They cross PCIe a group at a time, into two buffers that take turns.

use varve_device::{ALLOCATION_ALIGNMENT, Grid, LayerNorm, Linear, Matrix, VisionEncoder};
use varve_quant::Format;

use super::bump::{Bump, UNALLOCATED};
use super::call::Call;
use super::gemm::{Gemm, GemmKind, TileSize};
use super::lowering::ROW_THREADS;
use super::target::TargetLimits;
use crate::kernels::activations::{Activations, Affine};
use crate::kernels::gemm::GemmArgs;
use crate::kernels::vision_encoder::{
    ADD_AND_NORM, ADD_BIAS, ATTEND_PATCHES, AttendArgs, BiasArgs, CUT_PATCHES, CutArgs, GELU, GELU_TANH,
    HeadsArgs, NormArgs, SPLIT_HEADS,
};
use crate::kernels::{Address, Argument, Kernel, NULL, constants};

/// The tile of `attend_patches`: `QUERIES` and `KEYS` in the kernel.
const QUERIES: usize = 128;
const KEYS: usize = 64;

#[derive(Clone, Copy)]
pub enum VisionWeight<'a> {
    /// It is stored in [`VisionWeight::format_of`].
    Matrix(&'a Matrix),
    Floats(&'a [f32]),
}

impl VisionWeight<'_> {
    /// The encoder's activations have outliers that int8 would hide, so quantized weights are converted to f16.
    pub fn format_of(matrix: &Matrix) -> Format {
        if matches!(matrix.format, Format::F32 | Format::Bf16) { matrix.format } else { Format::F16 }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Matrix(matrix) => matrix.rows * matrix.columns * Self::format_of(matrix).block_bytes(),
            Self::Floats(values) => size_of_val(values),
        }
    }
}

/// Weights that cross PCIe together, and the calls that read them.
#[derive(Default)]
pub struct WeightGroup<'a> {
    /// The buffer in VRAM that it is copied to.
    pub address: Address,
    pub bytes: usize,
    /// Each with its offset, which is the same for every image.
    pub weights: Vec<(usize, VisionWeight<'a>)>,
    pub calls: Vec<Call>,
}

/// The calls for one image.
pub struct VisionEncoderPass<'a> {
    pub groups: Vec<WeightGroup<'a>>,
    /// Where the caller puts the image.
    pub rgb: Address,
    /// Holds every matrix product in turn, and at the end the embeddings.
    pub products: Address,
    /// Activations and weight buffers together.
    pub scratch_bytes: usize,
    encoder: &'a VisionEncoder,
    patches: usize,
    residual: Address,
    /// Holds every product's input in turn, as f16.
    halves: Address,
    /// The queries, keys and values of the block at hand.
    heads: Address,
    weight_buffers: [Address; 2],
    limits: TargetLimits,
}

impl<'a> VisionEncoderPass<'a> {
    pub fn lower(encoder: &'a VisionEncoder, grid: Grid, scratch: Address, limits: TargetLimits) -> Self {
        // A first lowering finds the largest group, which is the size of the buffers.
        let groups = Self::with_buffers(encoder, grid, scratch, 0, limits).groups;
        let buffer_bytes = groups.iter().map(|group| group.bytes).fold(0, usize::max);
        Self::with_buffers(encoder, grid, scratch, buffer_bytes, limits)
    }

    /// The pass that needs the most memory.
    pub fn largest(encoder: &'a VisionEncoder, limits: TargetLimits) -> Self {
        Self::lower(encoder, Grid { rows: 1, columns: *encoder.tokens.end() }, UNALLOCATED, limits)
    }

    /// The bytes of all groups.
    pub fn weight_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.bytes).sum()
    }

    fn with_buffers(
        encoder: &'a VisionEncoder,
        grid: Grid,
        scratch: Address,
        buffer_bytes: usize,
        limits: TargetLimits,
    ) -> Self {
        let cells = grid.tokens();
        let patches = cells * VisionEncoder::CELL_PATCHES;
        // The widest product of any layer, in values for each patch.
        let merger_widths = [&encoder.merge_in, &encoder.merge_out]
            .map(|linear| linear.bias.len().div_ceil(VisionEncoder::CELL_PATCHES));
        let mlp_widths = encoder.blocks.iter().map(|block| block.up.bias.len());
        let widest = mlp_widths.chain(merger_widths).fold(3 * encoder.width, usize::max);
        let pixels = encoder.patch.weights.columns;
        let mut room = Bump::new(scratch);
        let mut pass = VisionEncoderPass {
            groups: Vec::new(),
            rgb: room.take(patches * pixels),
            products: room.words(patches * widest),
            residual: room.words(patches * encoder.width),
            halves: room.take(2 * patches * widest.max(pixels)),
            heads: room.take(2 * patches * 3 * encoder.heads * encoder.head_size().next_multiple_of(16)),
            weight_buffers: [room.take(buffer_bytes), room.take(buffer_bytes)],
            scratch_bytes: room.peak(),
            encoder,
            patches,
            limits,
        };

        pass.begin_group();
        pass.cut_patches(grid);
        pass.multiply("patches", &encoder.patch, patches);
        // The layer whose product is yet to be added to the residual.
        let mut pending = &encoder.patch;
        for block in &encoder.blocks {
            pass.begin_group();
            pass.add_and_norm(pending, &block.attention_norm);
            pass.attend(&block.qkv, grid);
            pass.multiply("vision attention out", &block.output, patches);
            pass.add_and_norm(&block.output, &block.mlp_norm);
            pass.multiply("vision up", &block.up, patches);
            pass.add_bias(GELU_TANH, &block.up, patches);
            pass.multiply("vision down", &block.down, patches);
            pending = &block.down;
        }
        pass.begin_group();
        pass.add_and_norm(pending, &encoder.norm);
        pass.multiply("merge in", &encoder.merge_in, cells);
        pass.add_bias(GELU, &encoder.merge_in, cells);
        pass.begin_group();
        pass.multiply("merge out", &encoder.merge_out, cells);
        pass.add_bias(ADD_BIAS, &encoder.merge_out, cells);
        pass
    }

    fn begin_group(&mut self) {
        let address = self.weight_buffers[self.groups.len() % 2];
        self.groups.push(WeightGroup { address, ..WeightGroup::default() });
    }

    fn group(&mut self) -> &mut WeightGroup<'a> {
        self.groups.last_mut().expect("a pass starts by beginning a group")
    }

    /// Adds a weight to the group at hand, and returns where it will lie in VRAM.
    fn place(&mut self, weight: VisionWeight<'a>) -> Address {
        let group = self.group();
        let offset = group.bytes;
        group.weights.push((offset, weight));
        group.bytes += weight.bytes().next_multiple_of(ALLOCATION_ALIGNMENT);
        group.address + offset as u64
    }

    fn floats(&mut self, values: &'a [f32]) -> Address {
        self.place(VisionWeight::Floats(values))
    }

    fn call<A: Argument>(&mut self, kernel: Kernel<A>, blocks: usize, args: A) -> &mut Call {
        let &VisionEncoder { width, heads, epsilon, patch_side, position_side, .. } = self.encoder;
        let constants = constants!(
            WIDTH = width,
            HEADS = heads,
            EPSILON = epsilon,
            PATCH_SIDE = patch_side,
            POSITION_SIDE = position_side,
        );
        self.group().calls.push_mut(Call::new(kernel, constants, [blocks, 1, 1], ROW_THREADS, args))
    }

    fn cut_patches(&mut self, grid: Grid) {
        let args = CutArgs {
            rgb: self.rgb,
            positions: self.floats(&self.encoder.positions),
            pixels: self.halves,
            residual: self.residual,
            scale: self.encoder.pixel_scale,
            offset: self.encoder.pixel_offset,
            rows: grid.rows,
            columns: grid.columns,
        };
        self.call(CUT_PATCHES, self.patches, args);
    }

    /// Multiplies `tokens` rows of `halves` into `products`. The kernel that reads those adds the bias.
    fn multiply(&mut self, label: &'static str, linear: &'a Linear, tokens: usize) {
        let Matrix { rows, columns, .. } = linear.weights;
        let args = GemmArgs {
            jobs: NULL,
            inputs: NULL,
            weights: self.place(VisionWeight::Matrix(&linear.weights)),
            out: self.products,
            affine: Affine::default(),
            x: Activations { halves: self.halves, stride: columns, ..Activations::default() },
            out_stride: rows,
            rows,
            columns,
            tokens,
            normed: NULL,
        };
        let format = VisionWeight::format_of(&linear.weights);
        let gemm = Gemm { label, format, kind: GemmKind::Dense, splits: 1, args };
        let call = gemm.with_tiles(TileSize::Large, self.limits);
        self.group().calls.push(call);
    }

    /// Adds the layer's bias to `tokens` rows of `products`, with whatever activation `kernel` applies.
    fn add_bias(&mut self, kernel: Kernel<BiasArgs>, linear: &'a Linear, tokens: usize) {
        let bias = self.floats(&linear.bias);
        let args =
            BiasArgs { products: self.products, bias, activated: self.halves, width: linear.bias.len() };
        self.call(kernel, tokens, args);
    }

    fn add_and_norm(&mut self, added: &'a Linear, norm: &'a LayerNorm) {
        let args = NormArgs {
            residual: self.residual,
            products: self.products,
            bias: self.floats(&added.bias),
            norm_weight: self.floats(&norm.weight),
            norm_bias: self.floats(&norm.bias),
            normed: self.halves,
        };
        self.call(ADD_AND_NORM, self.patches, args);
    }

    fn attend(&mut self, qkv: &'a Linear, grid: Grid) {
        let encoder = self.encoder;
        let patches = self.patches;
        self.multiply("vision attention in", qkv, patches);
        let args = HeadsArgs {
            products: self.products,
            bias: self.floats(&qkv.bias),
            frequencies: self.floats(&encoder.frequencies),
            heads: self.heads,
            columns: grid.columns,
        };
        self.call(SPLIT_HEADS, patches, args);

        let padded = encoder.head_size().next_multiple_of(16);
        let tiles = patches.div_ceil(QUERIES);
        let launch_heads = self.limits.watchdog.map_or(encoder.heads, |watchdog| {
            (watchdog.max_blocks(2 * QUERIES * padded * patches) / tiles).max(1)
        });
        for first_head in (0..encoder.heads).step_by(launch_heads) {
            let heads = self.heads + (2 * first_head * patches * padded) as u64;
            let out = self.halves + (2 * first_head * encoder.head_size()) as u64;
            let call = self.call(ATTEND_PATCHES, tiles, AttendArgs { heads, out, patches });
            // Two tiles of keys and two of values.
            call.shared_bytes = 4 * KEYS * (2 * padded + 16);
            call.grid[1] = launch_heads.min(encoder.heads - first_head);
        }
    }
}
