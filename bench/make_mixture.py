#!/usr/bin/env python3
"""Write a stand-in for Qwen3-30B-A3B or gpt-oss-20b: its shapes and usual formats, random weights, flat routing.

Flat routing is the worst case for an expert cache, so it says little about a trained model's hit rates.
"""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from standin.metadata import tokenizer_metadata
from standin.tensor import Tensor, matrix, norm
from standin.writer import File, Metadata, scalar, text, write


@dataclass(frozen=True)
class Mixture:
    architecture: str
    layers: int
    context: int
    hidden: int
    vocab: int
    heads: int
    kv_heads: int
    head: int
    experts: int
    used: int
    width: int
    embedding_kind: str
    output_kind: str
    keys: Metadata  # those that only this architecture has
    block: Callable[["Mixture", int], Iterator[Tensor]]


def projections(m: Mixture, b: str, kind: str, value_kind: str) -> Iterator[Tensor]:
    yield matrix(b + "attn_q", (m.hidden, m.heads * m.head), kind)
    yield matrix(b + "attn_k", (m.hidden, m.kv_heads * m.head), kind)
    yield matrix(b + "attn_v", (m.hidden, m.kv_heads * m.head), value_kind)
    # Attention gives neighbouring tokens nearly the same output, and a loud one would make them share their experts.
    yield matrix(b + "attn_output", (m.heads * m.head, m.hidden), kind, 0.1)


def experts(m: Mixture, b: str, kind: str, down_kind: str) -> Iterator[Tensor]:
    yield matrix(b + "ffn_gate_inp", (m.hidden, m.experts), "F32")
    yield from (matrix(b + role, (m.hidden, m.width, m.experts), kind) for role in ("ffn_gate_exps", "ffn_up_exps"))
    yield matrix(b + "ffn_down_exps", (m.width, m.hidden, m.experts), down_kind, 0.5)


def qwen3_block(m: Mixture, index: int) -> Iterator[Tensor]:
    """As in Q4_K_M, which gives half of the layers more bits for their values and their experts' output."""
    b = f"blk.{index}."
    finer = "Q6_K" if index % 2 else "Q4_K"
    yield from (norm(b + role, m.hidden) for role in ("attn_norm", "ffn_norm"))
    yield from (norm(b + role, m.head) for role in ("attn_q_norm", "attn_k_norm"))
    yield from projections(m, b, "Q4_K", finer)
    yield from experts(m, b, "Q4_K", finer)


def gpt_oss_block(m: Mixture, index: int) -> Iterator[Tensor]:
    b = f"blk.{index}."
    yield from (norm(b + role, m.hidden) for role in ("attn_norm", "post_attention_norm"))
    yield Tensor(b + "attn_sinks.weight", (m.heads,), "F32", 1.0)
    for weight in (*projections(m, b, "Q8_0", "Q8_0"), *experts(m, b, "MXFP4", "MXFP4")):
        yield weight
        yield Tensor(weight.name.removesuffix("weight") + "bias", weight.shape[1:], "F32", 0.01)


QWEN3_KEYS = {"rope.freq_base": scalar(1e6, "f"), "attention.layer_norm_rms_epsilon": scalar(1e-6, "f")}
GPT_OSS_KEYS = {
    "rope.freq_base": scalar(1.5e5, "f"),
    "attention.layer_norm_rms_epsilon": scalar(1e-5, "f"),
    "attention.sliding_window": scalar(128),
    "rope.scaling.type": text("yarn"),
    "rope.scaling.factor": scalar(32, "f"),
    "rope.scaling.original_context_length": scalar(4096),
}
MIXTURES = {
    "qwen3-30b-a3b": Mixture(
        "qwen3moe", layers=48, context=40_960, hidden=2048, vocab=151_936, heads=32, kv_heads=4, head=128,
        experts=128, used=8, width=768, embedding_kind="Q4_K", output_kind="Q6_K",
        keys=QWEN3_KEYS, block=qwen3_block,
    ),
    "gpt-oss-20b": Mixture(
        "gpt-oss", layers=24, context=131_072, hidden=2880, vocab=201_088, heads=64, kv_heads=8, head=64,
        experts=32, used=4, width=2880, embedding_kind="Q8_0", output_kind="Q8_0",
        keys=GPT_OSS_KEYS, block=gpt_oss_block,
    ),
}  # fmt: skip


def metadata(name: str, m: Mixture, layers: int) -> Metadata:
    sizes = {
        "block_count": layers, "context_length": m.context, "embedding_length": m.hidden,
        "attention.head_count": m.heads, "attention.head_count_kv": m.kv_heads,
        "attention.key_length": m.head, "attention.value_length": m.head,
        "expert_count": m.experts, "expert_used_count": m.used,
        "feed_forward_length": m.width, "expert_feed_forward_length": m.width,
    }  # fmt: skip
    model = {key: scalar(value) for key, value in sizes.items()} | m.keys
    general = {"general.architecture": text(m.architecture), "general.name": text(f"{name} stand-in (random weights)")}
    return general | {f"{m.architecture}.{key}": value for key, value in model.items()} | tokenizer_metadata(m.vocab)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MIXTURES)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--layers", type=int, help="default: all of the model's")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    m = MIXTURES[args.model]
    layers = args.layers or m.layers
    tensors = [
        matrix("token_embd", (m.hidden, m.vocab), m.embedding_kind, math.sqrt(m.hidden)),
        norm("output_norm", m.hidden),
        matrix("output", (m.hidden, m.vocab), m.output_kind, 5.0),
        *(tensor for index in range(layers) for tensor in m.block(m, index)),
    ]
    write([File(args.out, metadata(args.model, m, layers), tensors)], args.seed, os.cpu_count() or 1)


if __name__ == "__main__":
    main()
