"""ggml's formats, and random blocks in them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Format:
    """A ggml type. Any bit pattern is a valid block once its scales are set."""

    type_id: int
    weights: int  # per block
    size: int  # bytes per block
    unit_rms: float = 1.0  # of a random block whose scale is 1
    scale_at: int = 0  # byte offset of the scale
    signed: bool = False  # the codes are off centre, so the scale takes a random sign
    minimum: float = 0.0  # a second fp16 after the scale, as a multiple of it


FORMATS = {
    "F32": Format(0, 1, 4),
    "F16": Format(1, 1, 2),
    "BF16": Format(30, 1, 2),
    "Q2_0": Format(42, 64, 18, 1.225, signed=True),
    "Q4_0": Format(2, 32, 18, 4.637, signed=True),
    "Q5_0": Format(6, 32, 22, 9.247, signed=True),
    "Q5_1": Format(7, 32, 24, 9.233, minimum=-15.5),
    "Q8_0": Format(8, 32, 34, 73.9),
    "Q3_K": Format(11, 256, 110, 43.3, scale_at=108),
    "Q4_K": Format(12, 256, 144, 168.8, minimum=7.5),
    "Q5_K": Format(13, 256, 176, 338.1, minimum=15.5),
    "Q6_K": Format(14, 256, 210, 1366.0, scale_at=208),
    "IQ1_M": Format(29, 256, 56, 7.19),
    "IQ2_XXS": Format(16, 256, 66, 53.3),
    "IQ2_S": Format(22, 256, 82, 56.5),
    "IQ3_S": Format(21, 256, 110, 140.4),
    "IQ4_NL": Format(20, 32, 18, 67.5, signed=True),
    "IQ4_XS": Format(23, 256, 136, 1246.0),
    "MXFP4": Format(39, 32, 17, 2.926),
    "NVFP4": Format(40, 64, 36, 2.926),
}
# NVFP4's block scales have only 8 bits, so each tensor has a further one that brings them into their range.
NVFP4_SCALE = 2.0**-12

# Block scales vary by +-25%; the second half of the table serves signed formats.
_SPREAD = np.linspace(0.75, 1.25, 128) / math.sqrt(1 + 0.25**2 / 3)
JITTER = {
    False: np.concatenate([_SPREAD, _SPREAD]).astype(np.float32),
    True: np.concatenate([_SPREAD, -_SPREAD]).astype(np.float32),
}


def random_blocks(kind: str, rms: Floats, rng: np.random.Generator) -> Bytes:
    """Random quantized blocks, shaped [rows, blocks, bytes], with the given RMS per block."""
    fmt = FORMATS[kind]
    size = rms.size * fmt.size
    raw = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)
    blocks = raw[:size].reshape(*rms.shape, fmt.size)
    jitter = JITTER[fmt.signed].take(rng.integers(0, 256, rms.shape, dtype=np.uint8))
    scale = jitter * rms * np.float32(1 / fmt.unit_rms)
    if kind == "MXFP4":  # its scale is a power of two: the exponent of a float32, rounded
        blocks[..., 0] = (scale.view(np.uint32) + (1 << 22)) >> 23
        return blocks
    if kind == "NVFP4":  # its four scales have 4 bits of exponent, with a bias of 7, and 3 of mantissa
        codes = (((scale / np.float32(NVFP4_SCALE)).view(np.int32) + (1 << 19)) >> 20) - ((127 - 7) << 3)
        blocks[..., :4] = codes.clip(0, 0x7E)[..., None]
        return blocks
    words = blocks.view(np.uint16)
    bits = scale.astype(np.float16).view(np.uint16)
    if kind == "IQ1_M":  # its scale lives in the top nibbles of the last four words
        for i in range(4):
            words[..., 24 + i] = (words[..., 24 + i] & 0x0FFF) | ((bits >> 4 * i) << 12)
        return blocks
    if kind == "Q8_0":  # quantizers never write -128
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
    if kind in ("Q4_K", "Q5_K"):  # each 6-bit minimum follows its scale, so sub-blocks are centred
        words[..., 4:6] = words[..., 2:4] ^ (words[..., 4:6] & 0x0303)
        low = words[..., 6:8] & 0x0F0F
        words[..., 6:8] = low | ((low << 4) ^ (words[..., 6:8] & 0x3030))
    words[..., fmt.scale_at // 2] = bits
    if fmt.minimum:
        words[..., 1] = (scale * np.float32(fmt.minimum)).astype(np.float16).view(np.uint16)
    return blocks


def encode_floats(kind: str, values: Floats) -> Bytes:
    if kind == "BF16":
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(np.float16 if kind == "F16" else np.float32).view(np.uint8)
