"""The model's tensors, and the sizes of their weights.

Routing is shaped by splitting the residual stream into three channel ranges:

  steady  the same values for every token: a bias for the routers, so some experts are hot
  topic   a slow average of recent tokens, kept by layer 0's DeltaNet: temporal locality
  token   everything else

Every other block writes almost nothing into the first two, and each router weighs the
three ranges so that their shares of its logits stay the same at every depth.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .blocks import NVFP4_SCALE
from .geometry import (
    ATTENTION_EVERY,
    CONV_TAPS,
    END_OF_TEXT,
    EXPERT_WIDTH,
    EXPERTS,
    GDN_DIM,
    GDN_KEYS,
    GDN_V_HEADS,
    GDN_VALUES,
    HC_RANK,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    INDEX_DIM,
    INDEX_HEADS,
    KV_HEADS,
    LAYERS,
    PLE_LAYER,
    STREAMS,
    VOCAB,
    WIDE,
)
from .presets import GATE_UP, MTP_PRESET, Preset
from .tensor import Gain, Tensor

STEADY, TOPIC, TOKEN = slice(0, 256), slice(256, 512), slice(512, HIDDEN)
SIDE_RMS = 0.5  # of the steady and topic channels; the embedding's token channels have 1
LEAK = 0.04  # what other blocks write into those channels, relative to the token channels
STEADY_PULL, TOPIC_PULL = 0.42, 1.14  # router logit spread from each, relative to the token part
ROUTER_SPREAD = 0.7  # logit spread of the token part
LOGIT_SPREAD = 5.0
MEMORY_TOKENS = (3.0, 1000.0)  # DeltaNet decay times, shortest and longest head
QUIET = (Gain(LEAK, rows=STEADY), Gain(LEAK, rows=TOPIC))  # for matrices that write the residual
SILU_RMS, SIGMOID_RMS = 0.6, 0.52  # of those functions on the inputs they get here


def token_variance(layer: int) -> float:
    """Variance of the residual's token channels at a layer's router (fitted to llama.cpp runs)."""
    return 1.05 + 0.29 * (layer >= PLE_LAYER) + 0.075 * layer


class Builder:
    """Describes the tensors of one layer, or with layer=None those outside the layers."""

    def __init__(self, preset: Preset, layer: int | None) -> None:
        self.preset = preset
        self.layer = -1 if layer is None else layer
        self.prefix = "" if layer is None else f"blk.{layer}."
        self.attention = layer == LAYERS or (self.layer + 1) % ATTENTION_EVERY == 0

    def matrix(self, role: str, shape: tuple[int, ...], gain: float, *gains: Gain) -> Tensor:
        """A matrix that multiplies the RMS of its input by `gain`."""
        ordinal = self.layer
        if role.startswith(("attn_", "ssm_")):
            before = self.layer // ATTENTION_EVERY
            ordinal = before if self.attention else self.layer - before
        kind = self.preset.kind(role, self.layer, ordinal)
        return Tensor(f"{self.prefix}{role}.weight", shape, kind, gain / math.sqrt(shape[0]), gains=gains)

    def norm(self, role: str, length: int, mean: float = 1.0) -> Tensor:
        return Tensor(f"{self.prefix}{role}.weight", (length,), "F32", 0.1 * mean, mean)

    def mixer(self, role: str, inject: bool = True, merged: bool = False) -> Iterator[Tensor]:
        """A hyper-connection mixer. The norm's 2 makes up for the sigmoid gate's 1/2."""
        yield self.norm(f"{role}_norm", WIDE, 2.0)
        yield self.matrix(f"{role}_up", (HC_RANK, WIDE), 1 / SILU_RMS)
        if merged:
            injection = Gain(0.5, rows=slice(HC_RANK, HC_RANK + STREAMS))
            yield self.matrix(f"{role}_down_inject", (WIDE, HC_RANK + STREAMS), 2.0, injection)
            return
        yield self.matrix(f"{role}_down", (WIDE, HC_RANK), 2.0)
        if inject:
            yield self.matrix(f"{role}_inject", (WIDE, STREAMS), 1.0)

    def delta_net(self) -> Iterator[Tensor]:
        channels = 2 * GDN_KEYS + GDN_VALUES
        queries, keys = slice(0, GDN_KEYS), slice(GDN_KEYS, 2 * GDN_KEYS)
        out = 0.2
        reads: tuple[Gain, ...] = ()
        writes: tuple[Gain, ...] = QUIET
        if self.layer == 0:  # a constant query reads the state as a slowly changing sum
            reads = (Gain(6.0, queries, STEADY), Gain(0.05, queries, slice(TOPIC.start, HIDDEN)))
            writes = (Gain(LEAK, rows=STEADY), Gain(SIDE_RMS / out, rows=TOPIC))
        yield self.matrix("attn_qkv", (HIDDEN, channels), 1.0, *reads)
        yield self.matrix("attn_gate", (HIDDEN, GDN_VALUES), 0.5)
        # Small keys stay where SiLU is linear; otherwise its mean would pile up in the state.
        taps = (Gain(0.05, rows=keys),)
        yield Tensor(f"{self.prefix}ssm_conv1d.weight", (CONV_TAPS, channels), "F32", 0.5, gains=taps)
        rates = tuple(-1 / np.geomspace(*MEMORY_TOKENS, GDN_V_HEADS))
        yield Tensor(f"{self.prefix}ssm_a", (GDN_V_HEADS,), "F32", 0.0, rates)
        yield Tensor(f"{self.prefix}ssm_dt.bias", (GDN_V_HEADS,), "F32", 0.1, 0.5)
        yield self.matrix("ssm_alpha", (HIDDEN, GDN_V_HEADS), 0.5)
        yield self.matrix("ssm_beta", (HIDDEN, GDN_V_HEADS), 0.5)
        yield self.norm("ssm_norm", GDN_DIM)
        yield self.matrix("ssm_out", (GDN_VALUES, HIDDEN), out / SIGMOID_RMS, *writes)

    def sparse_attention(self) -> Iterator[Tensor]:
        yield self.matrix("attn_q", (HIDDEN, 2 * HEADS * HEAD_DIM), 1.0)
        yield self.matrix("attn_k", (HIDDEN, KV_HEADS * HEAD_DIM), 1.0)
        yield self.matrix("attn_v", (HIDDEN, KV_HEADS * HEAD_DIM), 1.0)
        yield self.norm("attn_q_norm", HEAD_DIM, 1.5)
        yield self.norm("attn_k_norm", HEAD_DIM, 1.5)
        yield self.matrix("attn_output", (HEADS * HEAD_DIM, HIDDEN), 0.8, *QUIET)
        yield self.matrix("indexer.q_proj", (HIDDEN, INDEX_HEADS * INDEX_DIM), 1.0)
        yield self.matrix("indexer.k_proj", (HIDDEN, INDEX_DIM), 1.0)
        yield self.norm("indexer.q_norm", INDEX_DIM)
        yield self.norm("indexer.k_norm", INDEX_DIM)

    def ngram_module(self) -> Iterator[Tensor]:
        yield self.matrix("ple_key", (HIDDEN, WIDE), 1.0)
        yield self.matrix("ple_value", (HIDDEN, HIDDEN), 1.0, *QUIET)
        for role in ("ple_norm_key", "ple_norm_query", "ple_norm_conv"):
            yield self.norm(role, WIDE)
        yield self.matrix("ple_conv1d", (CONV_TAPS, WIDE), 0.2)

    def experts(self) -> Iterator[Tensor]:
        token_part = math.sqrt((TOKEN.stop - TOKEN.start) * token_variance(self.layer))
        side_part = math.sqrt(STEADY.stop) * SIDE_RMS
        steady = Gain(STEADY_PULL * token_part / side_part, columns=STEADY)
        topic = Gain(TOPIC_PULL * token_part / side_part, columns=TOPIC)
        yield self.matrix("ffn_gate_inp", (HIDDEN, EXPERTS), ROUTER_SPREAD, steady, topic)
        yield self.matrix("ffn_gate_inp_shexp", (HIDDEN,), 0.5)
        for role in GATE_UP:
            yield self.matrix(role, (HIDDEN, EXPERT_WIDTH, EXPERTS), 1.0)
        quiet = [Gain(LEAK, slice(e * HIDDEN, e * HIDDEN + TOKEN.start)) for e in range(EXPERTS)]
        yield self.matrix("ffn_down_exps", (EXPERT_WIDTH, HIDDEN, EXPERTS), 0.45 / SILU_RMS, *quiet)
        yield self.matrix("ffn_gate_shexp", (HIDDEN, EXPERT_WIDTH), 1.0)
        yield self.matrix("ffn_up_shexp", (HIDDEN, EXPERT_WIDTH), 1.0)
        yield self.matrix("ffn_down_shexp", (EXPERT_WIDTH, HIDDEN), 0.2 / SILU_RMS, *QUIET)

    def block(self, merged: bool = False) -> Iterator[Tensor]:
        if self.layer == PLE_LAYER:
            yield from self.ngram_module()
        yield from self.mixer("hc_attn", merged=merged)
        yield from self.sparse_attention() if self.attention else self.delta_net()
        yield from self.mixer("hc_ffn", merged=merged)
        yield from self.experts()

    def embedding_and_head(self) -> Iterator[Tensor]:
        embedding = self.matrix("token_embd", (HIDDEN, VOCAB), math.sqrt(HIDDEN), Gain(LEAK, columns=TOPIC))
        yield replace(embedding, shared_columns=STEADY.stop, shared_gain=SIDE_RMS)
        never_sampled = Gain(0.1, rows=slice(END_OF_TEXT, VOCAB))
        yield self.matrix("output", (HIDDEN, VOCAB), LOGIT_SPREAD, never_sampled)


def trunk_tensors(preset: Preset, layers: int) -> list[Tensor]:
    top = Builder(preset, None)
    blocks = [tensor for layer in range(layers) for tensor in Builder(preset, layer).block()]
    scales = [
        Tensor(experts.name.removesuffix("weight") + "scale", (EXPERTS,), "F32", 0.05 * NVFP4_SCALE, NVFP4_SCALE)
        for experts in blocks
        if experts.kind == "NVFP4"
    ]
    return [*top.embedding_and_head(), *top.mixer("output_hc", inject=False), *blocks, *scales]


def mtp_tensors(layers: int) -> list[Tensor]:
    """The draft block, with the merged mixer matrices that today's converter writes."""
    draft = Builder(MTP_PRESET, LAYERS)
    draft.prefix = f"blk.{layers}."
    return [
        *Builder(MTP_PRESET, None).embedding_and_head(),
        *draft.block(merged=True),
        draft.matrix("nextn.eh_proj", (2 * HIDDEN, HIDDEN), 1.0, Gain(0.2, rows=slice(0, TOKEN.start))),
        draft.norm("nextn.enorm", HIDDEN),
        draft.norm("nextn.hnorm", WIDE),
        *draft.mixer("nextn.hc_head", inject=False),
    ]
