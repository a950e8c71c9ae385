//! Products of quantised weights and 8-bit activations, equal to [`varve_quant::exact::dot_quantized`].
//!
//! Each lane of a vector works on its own row of weights. The stored bytes are transposed as they are
//! loaded, while they are still packed; from then on nothing crosses lanes. So scales are unpacked for all
//! rows at once, no sum needs reducing, and the serial chain of the specification is one `fma` per group
//! for a whole vector of rows. A format supplies only a [`Decoder`], and each group that it yields meets
//! all rows of activations before the next is decoded.

use std::marker::PhantomData;

use varve_quant::{Format, GROUP_VALUES};

use super::activations::{ActivationGroup, Layout};
use super::codebook_formats::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
use super::linear_formats::{
    Iq4Nl, Iq4Xs, Mxfp4, Q2_0, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};
use super::vector::Words;
use super::{Isa, PANEL_ROWS, PanelSums, prefetch};

/// One panel of weights times some rows of activations.
pub(crate) struct PanelProduct<'a> {
    /// [`PANEL_ROWS`] whole rows.
    pub weights: &'a [u8],
    /// The panel that is likely to come next, which is fetched meanwhile.
    pub upcoming: *const u8,
    /// `[group][row of activations]`, in the format's [`Layout`].
    pub x: &'a [ActivationGroup],
    /// One per row of activations; added to.
    pub sums: &'a mut [PanelSums],
}

/// The kernel of one quantised format.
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
            Iq3Xxs, Iq3S, Iq4Nl, Iq4Xs, Mxfp4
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
    row_bytes: usize,
    upcoming: *const u8,
    /// The activations of the groups to come.
    x: &'a [ActivationGroup],
    sums: &'a mut [PanelSums],
    /// Where this vector's rows start in the panel.
    first_row: usize,
    kinds: PhantomData<(V, D)>,
}

impl<V: Words, D: Decoder> Block<'_, V, D> {
    const GROUPS: usize = D::FORMAT.block_values() / GROUP_VALUES;

    /// The 16 bytes from `offset` on.
    #[inline(always)]
    pub fn words(&self, offset: usize) -> [V; 4] {
        assert!(offset + 16 <= D::FORMAT.block_bytes());
        // SAFETY: `multiply_panel` keeps `start` at a whole block of the first of `V::LANES` rows.
        unsafe { V::load_rows(self.start.add(offset), self.row_bytes) }
    }

    /// The 32 bytes from `offset` on.
    #[inline(always)]
    pub fn eight_words(&self, offset: usize) -> [V; 8] {
        join(self.words(offset), self.words(offset + 16))
    }

    /// Multiplies the next group with every row of activations.
    #[inline(always)]
    pub fn add(&mut self, group: Group<V>) {
        // Requests are spread evenly over the work: a burst would stall on the few that can be in flight.
        let bytes = (V::LANES * D::FORMAT.block_bytes()).div_ceil(Self::GROUPS);
        prefetch(self.upcoming, bytes);
        self.upcoming = self.upcoming.wrapping_add(bytes);

        let (x, later) = self.x.split_at(self.sums.len());
        self.x = later;
        for (x, sums) in x.iter().zip(self.sums.iter_mut()) {
            let sums = &mut sums.0[self.first_row..];
            Self::accumulate(&group, x, V::load(sums)).store(sums);
        }
    }

    /// [`varve_quant::exact::accumulate`] in each lane.
    #[inline(always)]
    fn accumulate(group: &Group<V>, x: &ActivationGroup, sum: V) -> V {
        let Layout { bias, halves, .. } = D::LAYOUT;
        let starts = if bias == 0 { [0; 2] } else { [x.sums[0], if halves { x.sums[1] } else { 0 }] };
        let first = V::dot(&group.codes[..4], &x.words[..4], starts[0], D::LARGEST);
        let second = V::dot(&group.codes[4..], &x.words[4..], starts[1], D::LARGEST);
        let dots =
            if halves { [first.to_float(), second.to_float()] } else { [first.add(second).to_float(); 2] };
        let dx = V::splat(x.dx);
        let sum = Self::weigh(dots, group.scales).mul_add(group.d.mul(dx), sum);
        if !D::FORMAT.has_minima() {
            return sum;
        }
        let totals = [V::splat_word(x.sums[0] as u32), V::splat_word(x.sums[1] as u32)];
        Self::weigh(totals, group.mins).mul_add(group.dmin.mul(dx), sum)
    }

    /// Applies integer sub-scales. All values stay below 2²⁴, so nothing is rounded.
    #[inline(always)]
    fn weigh(values: [V; 2], scales: [V; 2]) -> V {
        match (Self::GROUPS, D::LAYOUT.halves) {
            (..=2, _) => values[0],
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

#[inline(always)]
pub(super) fn multiply_panel<V: Words, D: Decoder>(product: PanelProduct) {
    let PanelProduct { weights, upcoming, x, sums } = product;
    let row_bytes = weights.len() / PANEL_ROWS;
    for first_row in (0..PANEL_ROWS / V::LANES).map(|part| part * V::LANES) {
        let rows = weights[first_row * row_bytes..][..V::LANES * row_bytes].as_ptr();
        let upcoming = upcoming.wrapping_add(first_row * row_bytes);
        let mut block =
            Block::<V, D> { start: rows, row_bytes, upcoming, x, sums, first_row, kinds: PhantomData };
        for index in 0..row_bytes / D::FORMAT.block_bytes() {
            block.start = rows.wrapping_add(index * D::FORMAT.block_bytes());
            D::decode(&mut block);
        }
    }
}
