//! Decoders of the formats that store each code by itself. [`varve_quant::unpack_group`] has the layouts.

use varve_quant::{Format, IQ4_LEVELS, MXFP4_LEVELS, NVFP4_UNIT};

use super::activations::Layout;
use super::quantized::{Block, Decoder, Group, join};
use super::vector::{EACH_BYTE, Words};

/// `width` bits of each byte of each word, from bit `first` on.
#[inline(always)]
fn fields<V: Words, const N: usize>(mut words: [V; N], first: usize, width: usize) -> [V; N] {
    for word in &mut words {
        *word = word.byte_bits(first, width);
    }
    words
}

/// The low nibbles of 16 bytes, then their high nibbles.
#[inline(always)]
fn nibbles<V: Words>(words: [V; 4]) -> [V; 8] {
    join(fields(words, 0, 4), fields(words, 4, 4))
}

/// The entries of `table` for [`nibbles`].
#[inline(always)]
fn translated<V: Words>(words: [V; 4], table: &[u8; 16]) -> [V; 8] {
    let mut codes = join(words, words);
    for (k, code) in codes.iter_mut().enumerate() {
        *code = (*code >> (k / 4 * 4)).translate(table);
    }
    codes
}

/// [`translated`] for IQ4. Where the bias would be dropped, it is added last, so that the compiler cancels the two.
#[inline(always)]
fn iq4_codes<V: Words>(words: [V; 4]) -> [V; 8] {
    const TABLES: [[u8; 16]; 2] = [biased(IQ4_LEVELS, 0), biased(IQ4_LEVELS, 128)];
    if V::HAS_VNNI { translated(words, &TABLES[1]) } else { with_bias(translated(words, &TABLES[0])) }
}

/// Signed bytes plus 128.
#[inline(always)]
fn with_bias<V: Words, const N: usize>(mut words: [V; N]) -> [V; N] {
    for word in &mut words {
        *word = *word ^ V::splat_word(128 * EACH_BYTE);
    }
    words
}

const fn biased(levels: [i8; 16], bias: u8) -> [u8; 16] {
    let mut table = [0; 16];
    let mut index = 0;
    while index < 16 {
        table[index] = bias.wrapping_add_signed(levels[index]);
        index += 1;
    }
    table
}

const MXFP4_CODES: [u8; 16] = biased(MXFP4_LEVELS, 12);

/// Adds 16 to code `i` where bit `i` of `bits` is set.
#[inline(always)]
fn with_fifth_bits<V: Words>(mut codes: [V; 8], bits: V) -> [V; 8] {
    for (k, code) in codes.iter_mut().enumerate() {
        *code = code.set_where(16, bits.shuffle([k as u8 / 2; 4]), 0x0804_0201 << (k % 2 * 4));
    }
    codes
}

/// Adds `bit` to each code whose byte of `plane` has bit `group` set.
#[inline(always)]
fn with_top_bits<V: Words>(mut codes: [V; 8], bit: u8, plane: &[V; 8], group: usize) -> [V; 8] {
    for (code, flags) in codes.iter_mut().zip(plane) {
        *code = code.set_where(bit, *flags, EACH_BYTE << group);
    }
    codes
}

/// `word - offset`, as a float.
#[inline(always)]
fn centred<V: Words>(word: V, offset: u32) -> V {
    word.add(V::splat_word(offset.wrapping_neg())).to_float()
}

/// The two bytes that belong to `group`, of 16 with one for each half, less `offset`.
#[inline(always)]
fn half_scales<V: Words>(bytes: &[V; 4], group: usize, offset: u32) -> [V; 2] {
    let pair = bytes[group / 2] >> (group % 2 * 16);
    [centred(pair.bits(0, 8), offset), centred(pair.bits(8, 8), offset)]
}

/// The scales at the start of a `Q4_K` or `Q5_K` block.
struct SixBitScales<V> {
    d: V,
    dmin: V,
    /// A byte for each group.
    scales: [V; 2],
    mins: [V; 2],
}

impl<V: Words> SixBitScales<V> {
    #[inline(always)]
    fn new([floats, scales, mins, rest]: [V; 4]) -> Self {
        SixBitScales {
            d: floats.half_to_float(),
            dmin: negated_high_half(floats),
            scales: [scales.byte_bits(0, 6), rest.byte_bits(0, 4) | scales.byte_bits(6, 2) << 4],
            mins: [mins.byte_bits(0, 6), rest.byte_bits(4, 4) | mins.byte_bits(6, 2) << 4],
        }
    }

    #[inline(always)]
    fn group(&self, g: usize, codes: [V; 8]) -> Group<V> {
        let scales = [self.scales[g / 4].bits(g % 4 * 8, 8).to_float(); 2];
        let mins = [self.mins[g / 4].bits(g % 4 * 8, 8).to_float(); 2];
        Group { codes, d: self.d, scales, dmin: self.dmin, mins }
    }
}

/// The `dmin` of a K-quant, from the word that holds both its floats.
#[inline(always)]
fn negated_high_half<V: Words>(floats: V) -> V {
    (floats >> 16).half_to_float() ^ V::splat(-0.0)
}

pub(super) struct Q2_0;

impl Decoder for Q2_0 {
    const FORMAT: Format = Format::Q2_0;
    const LAYOUT: Layout = Layout { strided: true, bias: 1, halves: false };
    const LARGEST: u8 = 3;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let d = block.words(0)[0].half_to_float();
        let words = block.words(2);
        for g in 0..2 {
            let mut codes = [d; 8];
            for (k, code) in codes.iter_mut().enumerate() {
                *code = words[2 * g + k / 4].byte_bits(k % 4 * 2, 2);
            }
            block.add(Group::new(d, codes));
        }
    }
}

pub(super) struct Q4_0;

impl Decoder for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const LAYOUT: Layout = Layout { strided: false, bias: 8, halves: false };
    const LARGEST: u8 = 15;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        block.add(Group::new(block.words(0)[0].half_to_float(), nibbles(block.words(2))));
    }
}

pub(super) struct Q4_1;

impl Decoder for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const LAYOUT: Layout = Layout { strided: false, bias: 0, halves: false };
    const LARGEST: u8 = 15;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let floats = block.words(0)[0];
        let group = Group::new(floats.half_to_float(), nibbles(block.words(4)));
        block.add(Group { dmin: (floats >> 16).half_to_float(), ..group });
    }
}

pub(super) struct Q5_0;

impl Decoder for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const LAYOUT: Layout = Layout { strided: false, bias: 16, halves: false };
    const LARGEST: u8 = 31;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let [first, second, ..] = block.words(0);
        let codes = with_fifth_bits(nibbles(block.words(6)), first >> 16 | second << 16);
        block.add(Group::new(first.half_to_float(), codes));
    }
}

pub(super) struct Q5_1;

impl Decoder for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const LAYOUT: Layout = Layout { strided: false, bias: 0, halves: false };
    const LARGEST: u8 = 31;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let [floats, bits, ..] = block.words(0);
        let group = Group::new(floats.half_to_float(), with_fifth_bits(nibbles(block.words(8)), bits));
        block.add(Group { dmin: (floats >> 16).half_to_float(), ..group });
    }
}

pub(super) struct Q8_0;

impl Decoder for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const LAYOUT: Layout = Layout { strided: false, bias: 128, halves: false };
    const LARGEST: u8 = 255;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        block.add(Group::new(block.words(0)[0].half_to_float(), with_bias(block.eight_words(2))));
    }
}

pub(super) struct Q2K;

impl Decoder for Q2K {
    const FORMAT: Format = Format::Q2K;
    const LAYOUT: Layout = Layout { strided: false, bias: 0, halves: true };
    const LARGEST: u8 = 3;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let packed = block.words(0);
        let floats = block.words(68)[3];
        let scales = fields(packed, 0, 4);
        let mins = fields(packed, 4, 4);
        let d = floats.half_to_float();
        let dmin = negated_high_half(floats);
        for run in 0..2 {
            let words = block.eight_words(16 + 32 * run);
            for g in 4 * run..4 * run + 4 {
                let scales = half_scales(&scales, g, 0);
                let mins = half_scales(&mins, g, 0);
                block.add(Group { codes: fields(words, g % 4 * 2, 2), d, scales, dmin, mins });
            }
        }
    }
}

pub(super) struct Q3K;

impl Decoder for Q3K {
    const FORMAT: Format = Format::Q3K;
    const LAYOUT: Layout = Layout { strided: false, bias: 4, halves: true };
    const LARGEST: u8 = 7;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let third_bits = block.eight_words(0);
        let packed = block.words(92);
        let d = (block.words(94)[3] >> 16).half_to_float();
        let mut scales = packed;
        for (i, scales) in scales.iter_mut().enumerate() {
            *scales = packed[1 + i % 2].byte_bits(i / 2 * 4, 4) | packed[3].byte_bits(2 * i, 2) << 4;
        }
        for run in 0..2 {
            let words = block.eight_words(32 + 32 * run);
            for g in 4 * run..4 * run + 4 {
                let codes = with_top_bits(fields(words, g % 4 * 2, 2), 4, &third_bits, g);
                block.add(Group { scales: half_scales(&scales, g, 32), ..Group::new(d, codes) });
            }
        }
    }
}

pub(super) struct Q4K;

impl Decoder for Q4K {
    const FORMAT: Format = Format::Q4K;
    const LAYOUT: Layout = Layout { strided: false, bias: 0, halves: false };
    const LARGEST: u8 = 15;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let scales = SixBitScales::new(block.words(0));
        for run in 0..4 {
            let words = block.eight_words(16 + 32 * run);
            for g in 2 * run..2 * run + 2 {
                block.add(scales.group(g, fields(words, g % 2 * 4, 4)));
            }
        }
    }
}

pub(super) struct Q5K;

impl Decoder for Q5K {
    const FORMAT: Format = Format::Q5K;
    const LAYOUT: Layout = Layout { strided: false, bias: 0, halves: false };
    const LARGEST: u8 = 31;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let scales = SixBitScales::new(block.words(0));
        let fifth_bits = block.eight_words(16);
        for run in 0..4 {
            let words = block.eight_words(48 + 32 * run);
            for g in 2 * run..2 * run + 2 {
                block.add(scales.group(g, with_top_bits(fields(words, g % 2 * 4, 4), 16, &fifth_bits, g)));
            }
        }
    }
}

pub(super) struct Q6K;

impl Decoder for Q6K {
    const FORMAT: Format = Format::Q6K;
    const LAYOUT: Layout = Layout { strided: false, bias: 32, halves: true };
    const LARGEST: u8 = 63;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let d = (block.words(194)[3] >> 16).half_to_float();
        let scales = with_bias(block.words(192));
        for run in 0..2 {
            let high = block.eight_words(128 + 32 * run);
            let low = [block.eight_words(64 * run), block.eight_words(64 * run + 32)];
            // Written out, so that each shift is a constant and two in a row become one.
            macro_rules! add_groups {
                ($($g:literal),*) => {$(
                    let mut codes = fields(low[$g % 2], $g / 2 * 4, 4);
                    for (code, high) in codes.iter_mut().zip(&high) {
                        *code = *code | high.byte_bits(2 * $g, 2) << 4;
                    }
                    block.add(Group { scales: half_scales(&scales, 4 * run + $g, 128), ..Group::new(d, codes) });
                )*};
            }
            add_groups!(0, 1, 2, 3);
        }
    }
}

pub(super) struct Iq4Nl;

impl Decoder for Iq4Nl {
    const FORMAT: Format = Format::Iq4Nl;
    const LAYOUT: Layout = Layout { strided: false, bias: 128, halves: false };
    const LARGEST: u8 = 241;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        block.add(Group::new(block.words(0)[0].half_to_float(), iq4_codes(block.words(2))));
    }
}

pub(super) struct Iq4Xs;

impl Decoder for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;
    const LAYOUT: Layout = Layout { strided: false, bias: 128, halves: false };
    const LARGEST: u8 = 241;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let [first, low, ..] = block.words(0);
        let d = first.half_to_float();
        for g in 0..8 {
            let scales = [centred(low.bits(4 * g, 4) | first.bits(16 + 2 * g, 2) << 4, 32); 2];
            block.add(Group { scales, ..Group::new(d, iq4_codes(block.words(8 + 16 * g))) });
        }
    }
}

pub(super) struct Mxfp4;

impl Decoder for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;
    const LAYOUT: Layout = Layout { strided: false, bias: 12, halves: false };
    const LARGEST: u8 = 24;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let e = block.words(0)[0].bits(0, 8);
        // The bits of a normal 2^(e - 128), or of the subnormal one, which are greater just for e < 2.
        let d = (e.add(V::splat_word(u32::MAX)) << 23).max(e.add(V::splat_word(1)) << 21);
        block.add(Group::new(d, translated(block.words(1), &MXFP4_CODES)));
    }
}

pub(super) struct Nvfp4;

impl Decoder for Nvfp4 {
    const FORMAT: Format = Format::Nvfp4;
    const LAYOUT: Layout = Layout { strided: false, bias: 12, halves: true };
    const LARGEST: u8 = 24;

    #[inline(always)]
    fn decode<V: Words>(block: &mut Block<V, Self>) {
        let stored = block.words(0)[0];
        let unsigned = stored.byte_bits(0, 7);
        // Adding 1 to the NaN 0x7F clears its seven bits.
        let is_nan = unsigned.add(V::splat_word(EACH_BYTE)) & (stored ^ V::splat_word(u32::MAX));
        let bytes = unsigned.add(is_nan.byte_bits(7, 1));
        // The same bits in an f16 give the scale divided by 256, and a sub-scale is the scale times 512.
        let unit = V::splat(256.0 * 512.0);
        for g in 0..2 {
            let first = (bytes.bits(16 * g, 7) << 7).half_to_float().mul(unit);
            let second = (bytes.bits(16 * g + 8, 7) << 7).half_to_float().mul(unit);
            let [l0, l1, l2, l3, h0, h1, h2, h3] = translated(block.words(4 + 16 * g), &MXFP4_CODES);
            let codes = [l0, l1, h0, h1, l2, l3, h2, h3];
            block.add(Group { scales: [first, second], ..Group::new(V::splat(NVFP4_UNIT), codes) });
        }
    }
}
