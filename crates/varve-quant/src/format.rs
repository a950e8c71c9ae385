//! The tensor formats and the size of their blocks.

use std::fmt;

/// Declares [`Format`] and its table: `Variant = id, name, values per block, bytes per block`.
macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $id:literal, $name:literal, $values:literal, $bytes:literal;)*) => {
        /// How a tensor's values are stored. The discriminant is the GGUF type id.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u32)]
        pub enum Format {
            $($(#[$doc])* $variant = $id,)*
        }

        impl Format {
            /// Every format, in order of id.
            pub const ALL: [Format; [$($id),*].len()] = [$(Format::$variant),*];

            /// The format with this GGUF type id.
            pub const fn from_id(id: u32) -> Option<Format> {
                match id {
                    $($id => Some(Format::$variant),)*
                    _ => None,
                }
            }

            /// The name as ggml spells it, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Format::$variant => $name,)*
                }
            }

            /// Values in one block; 1 for the float formats.
            pub const fn block_values(self) -> usize {
                match self {
                    $(Format::$variant => $values,)*
                }
            }

            /// Bytes in one block.
            pub const fn block_bytes(self) -> usize {
                match self {
                    $(Format::$variant => $bytes,)*
                }
            }
        }
    };
}

formats! {
    /// IEEE single precision.
    F32 = 0, "F32", 1, 4;
    /// IEEE half precision.
    F16 = 1, "F16", 1, 2;
    /// 4-bit codes with a scale.
    Q4_0 = 2, "Q4_0", 32, 18;
    /// 4-bit codes with a scale and a minimum.
    Q4_1 = 3, "Q4_1", 32, 20;
    /// 5-bit codes with a scale.
    Q5_0 = 6, "Q5_0", 32, 22;
    /// 5-bit codes with a scale and a minimum.
    Q5_1 = 7, "Q5_1", 32, 24;
    /// 8-bit codes with a scale.
    Q8_0 = 8, "Q8_0", 32, 34;
    /// 2-bit codes with a 4-bit sub-scale and minimum per 16.
    Q2K = 10, "Q2_K", 256, 84;
    /// 3-bit codes with a 6-bit sub-scale per 16.
    Q3K = 11, "Q3_K", 256, 110;
    /// 4-bit codes with a 6-bit sub-scale and minimum per 32.
    Q4K = 12, "Q4_K", 256, 144;
    /// 5-bit codes with a 6-bit sub-scale and minimum per 32.
    Q5K = 13, "Q5_K", 256, 176;
    /// 6-bit codes with an 8-bit sub-scale per 16.
    Q6K = 14, "Q6_K", 256, 210;
    /// Eight signed values per index into a codebook of 256.
    Iq2Xxs = 16, "IQ2_XXS", 256, 66;
    /// Eight signed values per index into a codebook of 512.
    Iq2Xs = 17, "IQ2_XS", 256, 74;
    /// Four signed values per index into a codebook of 256.
    Iq3Xxs = 18, "IQ3_XXS", 256, 98;
    /// Eight ternary values per index into a codebook of 2,048, shifted per 32.
    Iq1S = 19, "IQ1_S", 256, 50;
    /// 4-bit indices into 16 unevenly spaced levels.
    Iq4Nl = 20, "IQ4_NL", 32, 18;
    /// Four signed values per index into a codebook of 512.
    Iq3S = 21, "IQ3_S", 256, 110;
    /// Eight signed values per index into a codebook of 1,024.
    Iq2S = 22, "IQ2_S", 256, 82;
    /// The levels of `IQ4_NL` with a 6-bit sub-scale per 32.
    Iq4Xs = 23, "IQ4_XS", 256, 136;
    /// The codebook of `IQ1_S`, shifted per 8 and scaled per 16.
    Iq1M = 29, "IQ1_M", 256, 56;
    /// The upper half of an IEEE single.
    Bf16 = 30, "BF16", 1, 2;
    /// 4-bit floats (E2M1) with a power-of-two scale.
    Mxfp4 = 39, "MXFP4", 32, 17;
    /// 4-bit floats (E2M1) with an 8-bit float scale (E4M3) per 16.
    Nvfp4 = 40, "NVFP4", 64, 36;
    /// 2-bit codes with a scale.
    Q2_0 = 42, "Q2_0", 64, 18;
    /// 8-bit floats (E4M3, without infinities).
    F8E4m3 = 43, "F8_E4M3", 1, 1;
}

/// ggml's other types, by id. The last three orders of `Q4_0` were ARM's, and llama.cpp no longer reads them either.
const UNSUPPORTED: [(u32, &str); 13] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (41, "Q1_0"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
];

impl Format {
    /// The name of a GGUF type id for which there is no `Format`, if ggml has one.
    pub fn unsupported_name(id: u32) -> Option<&'static str> {
        UNSUPPORTED.into_iter().find(|&(known, _)| known == id).map(|(_, name)| name)
    }

    /// The GGUF type id.
    pub const fn id(self) -> u32 {
        self as u32
    }

    /// Bytes that `values` values take; `None` unless they are whole blocks of a size that fits `usize`.
    pub const fn row_bytes(self, values: usize) -> Option<usize> {
        if !values.is_multiple_of(self.block_values()) {
            return None;
        }
        (values / self.block_values()).checked_mul(self.block_bytes())
    }

    /// Whether each value is a float of its own, with no block around it.
    pub const fn is_float(self) -> bool {
        self.block_values() == 1
    }

    /// Whether weights have an additive term besides the scaled code.
    pub const fn has_minima(self) -> bool {
        matches!(self, Format::Q4_1 | Format::Q5_1 | Format::Q2K | Format::Q4K | Format::Q5K)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
