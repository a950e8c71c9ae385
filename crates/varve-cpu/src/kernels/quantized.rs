//! Products of quantized weights and 8-bit activations, equal to [`varve_quant::exact::dot_quantized`].
//!
//! Each lane of a vector works on its own row of weights. The stored bytes are transposed as they are
//! loaded, while they are still packed; from then on nothing crosses lanes. So scales are unpacked for all
//! rows at once, no sum needs reducing, and the serial chain of the specification is one `fma` per group
//! for a whole vector of rows. A format supplies only a [`Decoder`], and each group that it yields meets
//! all rows of activations before the next is decoded.
//!
//! A few rows of activations make so little work that memory sets the pace. [`multiply_band`] then gives each lane
//! a run of neighbouring rows, so that the processor sees as many long streams as there are lanes and fetches
//! them side by side.

use std::marker::PhantomData;

use varve_quant::{Format, GROUP_VALUES};

use super::activations::{ActivationGroup, Layout};
use super::codebook_formats::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
use super::linear_formats::{
    Iq4Nl, Iq4Xs, Mxfp4, Nvfp4, Q2_0, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};
use super::look_ups::{LookUps, MAX_LOOK_UPS};
use super::vector::Words;
use super::{Isa, LINE_BYTES, PANEL_ROWS, PanelSums, prefetch};

/// The most rows of activations that a band takes.
pub(crate) const BAND_INPUTS: usize = 8;

/// One panel of weights times some rows of activations, or a band of several panels times a few.
pub(crate) struct PanelProduct<'a> {
    /// Whole panels of [`PANEL_ROWS`] rows; more than one only if [`Isa::takes_bands`].
    pub weights: &'a [u8],
    /// The weights that are likely to come next, which are fetched meanwhile.
    pub upcoming: *const u8,
    pub inputs: usize,
    /// `[group][row of activations]`, in the format's [`Layout`].
    pub x: &'a [ActivationGroup],
    /// `[row of activations][panel]`, all zero.
    pub sums: &'a mut [PanelSums],
}

/// The kernel of one quantized format.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedKernel {
    pub layout: Layout,
    pub multiply: fn(Isa, PanelProduct),
}

impl QuantizedKernel {
    /// `None` for a float format.
    pub fn of(format: Format) -> Option<Self> {
        macro_rules! by_decoder {
            ($($name:ident),*) => {
                match format {
                    $(Format::$name => Some(Self { layout: $name::LAYOUT, multiply: Isa::multiply::<$name> }),)*
                    Format::F32 | Format::F16 | Format::Bf16 | Format::F8E4m3 => None,
                }
            };
        }
        by_decoder!(
            Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S,
            Iq3Xxs, Iq3S, Iq4Nl, Iq4Xs, Mxfp4, Nvfp4
        )
    }
}

/// Unpacks one format, as [`varve_quant::unpack_group`] does, for a vector of rows.
pub(super) trait Decoder: Sized {
    const FORMAT: Format;
    const LAYOUT: Layout;
    /// The largest code, bias included.
    const LARGEST: u8;
    const CODEBOOK_ENTRIES: usize = 0;

    /// Passes each group of the block to [`Block::add`], in order. Must be `#[inline(always)]`.
    fn decode<V: Words>(block: &mut Block<V, Self>);
}

/// 32 weights of each row. Everything but the codes is a float, which holds these integers exactly.
#[derive(Clone, Copy)]
pub(super) struct Group<V> {
    /// Biased, in the order of the [`Layout`].
    pub codes: [V; 8],
    pub d: V,
    /// Only formats with several groups in a block have these. The second counts only with [`Layout::halves`].
    pub scales: [V; 2],
    pub dmin: V,
    /// Laid out like `scales`.
    pub mins: [V; 2],
}

impl<V: Words> Group<V> {
    /// With sub-scales and minima of 1.
    #[inline(always)]
    pub fn new(d: V, codes: [V; 8]) -> Self {
        let one = V::splat(1.0);
        Group { codes, d, scales: [one; 2], dmin: V::splat(0.0), mins: [one; 2] }
    }
}

/// One block of each of a vector's rows, and the sums that it adds to.
pub(super) struct Block<'a, V, D> {
    /// The block of the first row.
    start: *const u8,
    /// Bytes from one lane's row to the next one's.
    stride: usize,
    /// What to prefetch along with the next group.
    upcoming: Option<*const u8>,
    /// The activations of the groups to come.
    x: &'a [ActivationGroup],
    sums: &'a mut [PanelSums],
    /// Where this vector's rows start in the panel.
    first_row: usize,
    pub look_ups: LookUps<'a, V>,
    format: PhantomData<D>,
}

impl<V: Words, D: Decoder> Block<'_, V, D> {
    const GROUPS: usize = D::FORMAT.block_values() / GROUP_VALUES;
    const HAS_TWO_PASSES: bool = D::CODEBOOK_ENTRIES > 0 && !V::HAS_VNNI;

    /// Adds the block that `start` points to.
    #[inline(always)]
    fn decode(&mut self) {
        if Self::HAS_TWO_PASSES {
            self.look_ups.begin_noting();
            D::decode(self);
            self.look_ups.begin_reading();
        }
        D::decode(self);
    }

    /// The 16 bytes from `offset` on.
    #[inline(always)]
    pub fn words(&self, offset: usize) -> [V; 4] {
        assert!(offset + 16 <= D::FORMAT.block_bytes());
        // SAFETY: `start` is kept at a whole block of the first of `V::LANES` rows that lie `stride` apart.
        unsafe { V::load_rows(self.start.add(offset), self.stride) }
    }

    /// The 32 bytes from `offset` on.
    #[inline(always)]
    pub fn eight_words(&self, offset: usize) -> [V; 8] {
        join(self.words(offset), self.words(offset + 16))
    }

    /// Multiplies the next group with every row of activations.
    #[inline(always)]
    pub fn add(&mut self, group: Group<V>) {
        if Self::HAS_TWO_PASSES && self.look_ups.is_noting {
            return;
        }
        // Prefetches are spread evenly over the work. A core has few in flight, so a burst would stall.
        if let Some(upcoming) = &mut self.upcoming {
            let bytes = (V::LANES * D::FORMAT.block_bytes()).div_ceil(Self::GROUPS);
            prefetch(*upcoming, bytes);
            *upcoming = upcoming.wrapping_add(bytes);
        }

        let (x, later) = self.x.split_at(self.sums.len());
        self.x = later;
        if V::HAS_VNNI {
            for (x, sums) in x.iter().zip(self.sums.iter_mut()) {
                Self::accumulate(&group, x, Self::dots(&group, x), &mut sums.0[self.first_row..]);
            }
            return;
        }
        // The next row's integers are started first, or this row's floats would clog the scheduler while they wait.
        let Some((last, sums)) = self.sums.split_last_mut() else { return };
        let mut dots = Self::dots(&group, &x[0]);
        for ((x, next), sums) in x.iter().zip(&x[1..]).zip(&mut *sums) {
            let due = std::mem::replace(&mut dots, Self::dots(&group, next));
            Self::accumulate(&group, x, due, &mut sums.0[self.first_row..]);
        }
        Self::accumulate(&group, &x[sums.len()], dots, &mut last.0[self.first_row..]);
    }

    /// The integer products of the codes: for each half, or twice for the whole.
    #[inline(always)]
    fn dots(group: &Group<V>, x: &ActivationGroup) -> [V; 2] {
        let starts = if D::LAYOUT.bias == 0 { [0; 2] } else { x.sums };
        if !D::LAYOUT.halves {
            return [V::dot(&group.codes, &x.words, starts[0], D::LARGEST); 2];
        }
        [
            V::dot(&group.codes[..4], &x.words[..4], starts[0], D::LARGEST),
            V::dot(&group.codes[4..], &x.words[4..], starts[1], D::LARGEST),
        ]
    }

    /// [`varve_quant::exact::accumulate`] in each lane.
    #[inline(always)]
    fn accumulate(group: &Group<V>, x: &ActivationGroup, dots: [V; 2], sums: &mut [f32]) {
        let dots = [dots[0].to_float(), dots[1].to_float()];
        let dx = V::splat(x.dx);
        let mut sum = Self::weigh(dots, group.scales).mul_add(group.d.mul(dx), V::load(sums));
        if D::FORMAT.has_minima() {
            let totals = [V::splat_word(x.sums[0] as u32), V::splat_word(x.sums[1] as u32)];
            sum = Self::weigh(totals, group.mins).mul_add(group.dmin.mul(dx), sum);
        }
        sum.store(sums);
    }

    /// Applies integer sub-scales. Nothing is rounded, except by the `fma` of `NVFP4`, as specified.
    #[inline(always)]
    fn weigh(values: [V; 2], scales: [V; 2]) -> V {
        match (Self::GROUPS, D::LAYOUT.halves) {
            (..=2, false) => values[0],
            (_, false) => values[0].mul(scales[0]),
            (_, true) => values[0].mul_add(scales[0], values[1].mul(scales[1])),
        }
    }
}

/// The codes of a group from those of its halves.
#[inline(always)]
pub(super) fn join<V>([a, b, c, d]: [V; 4], [e, f, g, h]: [V; 4]) -> [V; 8] {
    [a, b, c, d, e, f, g, h]
}

/// The product for an instruction set that [takes bands](Isa::takes_bands).
#[inline(always)]
pub(super) fn multiply_band_or_panel<V: Words, D: Decoder>(product: PanelProduct) {
    match product.inputs {
        1 => multiply_band::<V, D, 1>(product),
        2..=BAND_INPUTS => multiply_band::<V, D, BAND_INPUTS>(product),
        _ => multiply_panel::<V, D, false>(product),
    }
}

/// With `IS_ONE_ROW` there is a single row of activations, whose sums then stay in a register.
#[inline(always)]
pub(super) fn multiply_panel<V: Words, D: Decoder, const IS_ONE_ROW: bool>(product: PanelProduct) {
    let PanelProduct { weights, upcoming, x, sums: out, .. } = product;
    let own = &mut [PanelSums::default()];
    let sums = if IS_ONE_ROW { &mut *own } else { &mut *out };
    let row_bytes = weights.len() / PANEL_ROWS;
    let notes = &mut [[V::splat(0.0); 2]; MAX_LOOK_UPS];
    for first_row in (0..PANEL_ROWS / V::LANES).map(|part| part * V::LANES) {
        let rows = weights[first_row * row_bytes..][..V::LANES * row_bytes].as_ptr();
        let upcoming = Some(upcoming.wrapping_add(first_row * row_bytes));
        let mut block = Block::<V, D> {
            start: rows,
            stride: row_bytes,
            upcoming,
            x,
            sums,
            first_row,
            look_ups: LookUps::new(notes),
            format: PhantomData,
        };
        for index in 0..row_bytes / D::FORMAT.block_bytes() {
            block.start = rows.wrapping_add(index * D::FORMAT.block_bytes());
            block.decode();
        }
    }
    if IS_ONE_ROW {
        out[0] = own[0];
    }
}

/// Multiplies a band by up to `MAX_INPUTS` rows of activations. The band's rows are divided into `V::LANES` equal runs,
/// and each lane works through one run.
#[inline(always)]
fn multiply_band<V: Words, D: Decoder, const MAX_INPUTS: usize>(product: PanelProduct) {
    let PanelProduct { weights, upcoming, inputs, x, sums: out } = product;
    let inputs = if MAX_INPUTS == 1 { 1 } else { inputs };
    let panels = out.len() / inputs;
    let run = panels * PANEL_ROWS / V::LANES;
    let block_bytes = D::FORMAT.block_bytes();
    let stride = weights.len() / V::LANES;
    let row_bytes = stride / run;
    let notes = &mut [[V::splat(0.0); 2]; MAX_LOOK_UPS];
    for row in 0..run {
        let rows = weights.as_ptr().wrapping_add(row * row_bytes);
        let next_rows = if row + 1 < run { rows.wrapping_add(row_bytes) } else { upcoming };
        let sums = &mut [PanelSums::default(); MAX_INPUTS][..inputs];
        let mut fetched = 0;
        let mut block = Block::<V, D> {
            start: rows,
            stride,
            upcoming: None,
            x,
            sums,
            first_row: 0,
            look_ups: LookUps::new(notes),
            format: PhantomData,
        };
        for offset in (0..row_bytes / block_bytes).map(|index| index * block_bytes) {
            while fetched < offset + block_bytes {
                (0..V::LANES).for_each(|lane| prefetch(next_rows.wrapping_add(lane * stride + fetched), 1));
                fetched += LINE_BYTES;
            }
            block.start = rows.wrapping_add(offset);
            block.decode();
        }
        for (out, sums) in out.chunks_mut(panels).zip(sums) {
            for (place, &sum) in (row..).step_by(run).zip(&sums.0[..V::LANES]) {
                out[place / PANEL_ROWS].0[place % PANEL_ROWS] = sum;
            }
        }
    }
}
