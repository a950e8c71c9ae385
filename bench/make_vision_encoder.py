#!/usr/bin/env python3
"""Writes a vision encoder with the shapes and types of Flash-Next's (0.9 GB) and random weights, to measure speed."""

import argparse
import math
from pathlib import Path

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.gguf_writer import GGUFWriter

WIDTH, HEADS, MLP_WIDTH, PATCH_SIDE, POSITIONS = 1152, 16, 4304, 16, 48 * 48


class VisionEncoder:
    """An mmproj file whose weights keep activations near 1."""

    def __init__(self, path: Path, seed: int) -> None:
        self.writer = GGUFWriter(path, "clip")
        self.rng = np.random.default_rng(seed)

    def floats(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> None:
        """Adds an F32 tensor."""
        self.writer.add_tensor(name, self.rng.standard_normal(shape, np.float32) * deviation + mean)

    def linear(self, name: str, inputs: int, outputs: int) -> None:
        """Adds a BF16 matrix and its bias."""
        values = (self.rng.random((outputs, inputs), np.float32) - 0.5) * math.sqrt(12 / inputs)
        high_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
        self.writer.add_tensor(f"{name}.weight", high_halves.view(np.uint8), raw_dtype=GGMLQuantizationType.BF16)
        self.floats(f"{name}.bias", (outputs,), 0.1)

    def norm(self, name: str) -> None:
        """Adds a LayerNorm."""
        self.floats(f"{name}.weight", (WIDTH,), 0.1, 1.0)
        self.floats(f"{name}.bias", (WIDTH,), 0.1)

    def write(self, blocks: int, hidden: int) -> None:
        """Adds everything, and writes the file."""
        sizes = {
            "projection_dim": hidden,
            "embedding_length": WIDTH,
            "feed_forward_length": MLP_WIDTH,
            "attention.head_count": HEADS,
            "block_count": blocks,
            "image_size": 768,
            "patch_size": PATCH_SIDE,
            "spatial_merge_size": 2,
        }
        for key, size in sizes.items():
            self.writer.add_uint32(f"clip.vision.{key}", size)
        self.writer.add_bool("clip.has_vision_encoder", True)
        self.writer.add_bool("clip.use_gelu", True)
        self.writer.add_string("clip.projector_type", "qwen3vl_merger")
        self.writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        self.writer.add_array("clip.vision.image_mean", [0.5] * 3)
        self.writer.add_array("clip.vision.image_std", [0.5] * 3)

        for name in ["weight", "weight.1"]:
            self.floats(f"v.patch_embd.{name}", (WIDTH, 3, PATCH_SIDE, PATCH_SIDE), 0.04)
        self.floats("v.patch_embd.bias", (WIDTH,), 0.1)
        self.floats("v.position_embd.weight", (POSITIONS, WIDTH), 0.5)
        for block in range(blocks):
            self.norm(f"v.blk.{block}.ln1")
            self.linear(f"v.blk.{block}.attn_qkv", WIDTH, 3 * WIDTH)
            self.linear(f"v.blk.{block}.attn_out", WIDTH, WIDTH)
            self.norm(f"v.blk.{block}.ln2")
            self.linear(f"v.blk.{block}.ffn_up", WIDTH, MLP_WIDTH)
            self.linear(f"v.blk.{block}.ffn_down", MLP_WIDTH, WIDTH)
        self.norm("v.post_ln")
        self.linear("mm.0", 4 * WIDTH, 4 * WIDTH)
        self.linear("mm.2", 4 * WIDTH, hidden)

        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the file; beside a model, mmproj.gguf is found by --vision")
    parser.add_argument("--hidden", type=int, default=2560, help="the language model's width")
    parser.add_argument("--blocks", type=int, default=27)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    VisionEncoder(args.out, args.seed).write(args.blocks, args.hidden)


if __name__ == "__main__":
    main()
