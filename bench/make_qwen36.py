#!/usr/bin/env python3
"""Write a stand-in for Qwen3.6-35B-A3B: its shapes at about 4.5 bits, random weights, flat routing.

It times dense attention and a model that fits in VRAM. Its routing says nothing about hit rates.
"""

import argparse
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from standin.metadata import tokenizer_metadata
from standin.tensor import Tensor, matrix, norm
from standin.writer import File, Metadata, array, scalar, text, write

HIDDEN, VOCAB, EXPERTS, USED, WIDTH = 2048, 248_320, 256, 8, 512
HEADS, KV_HEADS, HEAD, KEY_HEADS, VALUE_HEADS, STATE = 16, 2, 256, 16, 32, 128


def block(index: int) -> Iterator[Tensor]:
    b = f"blk.{index}."
    values = VALUE_HEADS * STATE
    channels = 2 * KEY_HEADS * STATE + values
    yield from (norm(b + "attn_norm", HIDDEN), norm(b + "post_attention_norm", HIDDEN))
    if index % 4 == 3:
        yield matrix(b + "attn_q", (HIDDEN, 2 * HEADS * HEAD), "Q8_0")
        yield from (matrix(b + role, (HIDDEN, KV_HEADS * HEAD), "Q8_0") for role in ("attn_k", "attn_v"))
        yield from (norm(b + role, HEAD) for role in ("attn_q_norm", "attn_k_norm"))
        yield matrix(b + "attn_output", (HEADS * HEAD, HIDDEN), "Q8_0", 0.5)
    else:
        yield matrix(b + "attn_qkv", (HIDDEN, channels), "Q8_0")
        yield matrix(b + "attn_gate", (HIDDEN, values), "Q8_0")
        yield Tensor(b + "ssm_conv1d.weight", (4, channels), "F32", 0.5)
        yield Tensor(b + "ssm_a", (VALUE_HEADS,), "F32", 0.0, tuple(-1 / np.geomspace(3, 1000, VALUE_HEADS)))
        yield Tensor(b + "ssm_dt.bias", (VALUE_HEADS,), "F32", 0.1, 0.5)
        yield from (matrix(b + role, (HIDDEN, VALUE_HEADS), "F32", 0.5) for role in ("ssm_alpha", "ssm_beta"))
        yield norm(b + "ssm_norm", STATE)
        yield matrix(b + "ssm_out", (values, HIDDEN), "Q8_0", 0.2)
    yield matrix(b + "ffn_gate_inp", (HIDDEN, EXPERTS), "F32")
    yield matrix(b + "ffn_gate_inp_shexp", (HIDDEN,), "F32")
    yield from (matrix(b + role, (HIDDEN, WIDTH, EXPERTS), "Q4_K") for role in ("ffn_gate_exps", "ffn_up_exps"))
    yield matrix(b + "ffn_down_exps", (WIDTH, HIDDEN, EXPERTS), "Q5_K", 0.5)
    yield from (matrix(b + role, (HIDDEN, WIDTH), "Q8_0") for role in ("ffn_gate_shexp", "ffn_up_shexp"))
    yield matrix(b + "ffn_down_shexp", (WIDTH, HIDDEN), "Q8_0", 0.3)


def metadata(layers: int) -> Metadata:
    sizes = {
        "block_count": layers, "context_length": 262_144, "embedding_length": HIDDEN,
        "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD, "attention.value_length": HEAD, "rope.dimension_count": 64,
        "expert_count": EXPERTS, "expert_used_count": USED,
        "expert_feed_forward_length": WIDTH, "expert_shared_feed_forward_length": WIDTH,
        "ssm.conv_kernel": 4, "ssm.state_size": STATE, "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS, "ssm.inner_size": VALUE_HEADS * STATE, "full_attention_interval": 4,
    }  # fmt: skip
    model = {key: scalar(value) for key, value in sizes.items()} | {
        "attention.layer_norm_rms_epsilon": scalar(1e-6, "f"),
        "rope.freq_base": scalar(1e7, "f"),
        "rope.dimension_sections": array([11, 11, 10, 0]),
    }
    general = {"general.architecture": text("qwen35moe"), "general.name": text("Qwen3.6 stand-in (random weights)")}
    return general | {f"qwen35moe.{key}": value for key, value in model.items()} | tokenizer_metadata()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    ends = [matrix("token_embd", (HIDDEN, VOCAB), "Q8_0", math.sqrt(HIDDEN)), norm("output_norm", HIDDEN)]
    ends.append(matrix("output", (HIDDEN, VOCAB), "Q6_K", 5.0))
    tensors = ends + [tensor for index in range(args.layers) for tensor in block(index)]
    write([File(args.out, metadata(args.layers), tensors)], args.seed, os.cpu_count() or 1)


if __name__ == "__main__":
    main()
