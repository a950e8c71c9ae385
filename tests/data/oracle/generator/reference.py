"""The random model in transformers, and tokens on which none of its choices is close."""

import copy
import math
import re
import zlib
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from settings import Settings
from transformers import Qwen4ExpConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

# Matrices are N(0, gain^2 / fan_in). The gains keep every gate away from both saturation and its
# midpoint, and make each branch add about as much to the residual as is already there.
GAINS = [
    ("mix_weight_down", 6.0),
    ("mix_weight_up", 1.5),
    ("block_inject", 4.0),
    ("o_proj", 3.5),
    ("out_proj", 1.2),
    ("shared_expert.down", 2.0),
    ("down_proj", 1.5),
    (r"mlp\.gate\.", 3.0),
    ("lm_head", 5.0),
    (r"ple\.conv1d", 0.7),
    (r"conv1d|ple\.", 1.0),
    (".", 2.0),
]
SETTLED_AT_A_TIME = 8
MAX_REDRAWS = 2000


def make_config(s: Settings, ids: dict[str, int]) -> dict[str, Any]:
    """The checkpoint's config.json, given the ids of the control tokens."""
    text = {
        "model_type": "qwen4_exp_text",
        "vocab_size": s.vocab,
        "hidden_size": s.hidden,
        "num_hidden_layers": s.layers,
        "full_attention_interval": s.interval,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "hidden_act": "silu",
        "layer_types": ["linear_attention" if (i + 1) % s.interval else "full_attention" for i in range(s.layers)],
        "max_position_embeddings": 262144,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": s.k_heads,
        "linear_num_value_heads": s.v_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "output_gate_type": "sigmoid",
        "num_experts": s.experts,
        "num_experts_per_tok": s.top_k,
        "moe_intermediate_size": s.expert_width,
        "shared_expert_intermediate_size": s.shared_width,
        "hc_count": 4,
        "hc_lowrank": s.low_rank,
        "indexer_n_heads": s.index_heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": s.budget,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [s.ple_layer + 1],
        "ple_embed_dim": s.hidden,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": s.heads_per_ngram,
        "ngram_vocab_size_base": s.ngram_base,
        "split_ngram_parts": 2,
        "seed": s.seed,
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|endoftext|>"],
        "tie_word_embeddings": False,
        "mtp_num_hidden_layers": 1,
    }
    return {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "text_config": text,
        # The model class needs a vision tower. It is never run, so it is kept small.
        "vision_config": {
            "depth": 2,
            "hidden_size": 144,
            "num_heads": 2,
            "intermediate_size": 208,
            "out_hidden_size": s.hidden,
            "num_position_embeddings": 49,
        },
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "tie_word_embeddings": False,
    }


def draw(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.float64]:
    """The random values of one weight; they depend only on its name and the seed."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values = rng.standard_normal(shape)
    if name.endswith("A_log"):  # memories from about 1 to about 100 tokens long
        return rng.permutation(np.linspace(math.log(0.015), 0.0, shape[0]))
    if name.endswith("bias"):
        return values * (0.5 if "dt_bias" in name else 0.2)
    if len(shape) == 1:
        values *= 0.25
        if re.search(r"[qk]_(layer)?norm", name):  # the rotated dimensions carry much of each score
            values[:64] += 0.7
        return values + 1 if "linear_attn.norm" in name else values
    if re.search("embed_tokens|ngram_embedding", name):
        return values
    gain = next(gain for pattern, gain in GAINS if re.search(pattern, name))
    return values * gain / math.sqrt(shape[-1])


class Reference:
    """The transformers model, and its weights under the names of the published checkpoint."""

    def __init__(self, config: dict[str, Any], seed: int) -> None:
        parsed = Qwen4ExpConfig(**copy.deepcopy(config))
        parsed._attn_implementation = parsed._experts_implementation = "eager"
        self.model = modeling.Qwen4ExpForConditionalGeneration(parsed).float().eval()
        self.weights: dict[str, torch.Tensor] = dict(self.model.state_dict())
        for name, weight in self.weights.items():
            if weight.is_floating_point():
                weight.copy_(torch.from_numpy(draw(name, tuple(weight.shape), seed)))

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """The logits after every token."""
        return np.asarray(self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy())

    def margins(self, tokens: list[int]) -> NDArray[np.float32]:
        """Per position, the narrowest gap between the last expert or block chosen and the next."""
        gaps = torch.full((len(tokens),), math.inf)
        original_select = modeling.select_topk_indices

        def note(scores: torch.Tensor, chosen: int, unit: torch.Tensor) -> None:
            if scores.shape[-1] > chosen:
                top = scores.topk(chosen + 1).values
                gap = (top[:, chosen - 1] - top[:, chosen]) / unit
                gap = gap.nan_to_num(nan=math.inf, posinf=math.inf)
                gaps[-len(gap) :] = torch.minimum(gaps[-len(gap) :], gap)

        def select(scores: torch.Tensor, budget: int) -> Any:
            note(scores[0], budget, scores[scores.isfinite()].std())
            return original_select(scores, budget)

        def after_router(router: Any, _: object, output: tuple[torch.Tensor, ...]) -> None:
            note(output[0], router.top_k, output[0].std())

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(modeling, "select_topk_indices", select))
            for module in self.model.modules():
                if isinstance(module, modeling.Qwen4ExpTextTopKRouter):
                    stack.enter_context(module.register_forward_hook(after_router))
            self.logits(tokens)
        return np.asarray(gaps.numpy())


def make_tokens(reference: Reference, s: Settings, ids: dict[str, int]) -> list[int]:
    """Random tokens with n-gram boundaries among them, redrawn until every choice is clear."""
    rng = np.random.default_rng(s.seed)
    boundary = ids["<|endoftext|>"]  # also the number of ordinary tokens
    tokens = [int(token) for token in rng.integers(boundary, size=s.tokens)]
    fixed: dict[int, int] = {}
    position = 5
    while position < s.tokens - 3:
        fixed[position] = boundary
        position += int(rng.integers(6, 14))
    second, third, fourth = list(fixed)[1:4]
    # Two boundaries in a row, two with one token between, and control tokens that are none.
    fixed |= {second + 1: boundary, third + 2: boundary}
    fixed |= {fourth + 2: ids["<|im_end|>"], fourth + 4: ids["<|im_start|>"]}
    tokens = [fixed.get(position, token) for position, token in enumerate(tokens)]

    redraws: Counter[int] = Counter()
    for end in range(SETTLED_AT_A_TIME, s.tokens + SETTLED_AT_A_TIME, SETTLED_AT_A_TIME):
        while len(close := np.flatnonzero(reference.margins(tokens[:end]) < s.margin)):
            row = int(close[0])
            redraws[row] += 1
            if redraws[row] > MAX_REDRAWS:
                raise SystemExit(f"position {row} stays a near-tie: try another seed or a smaller margin")
            free = [position for position in range(row + 1) if position not in fixed]
            goes_back = redraws[row] % 40 == 0 and len(free) > 1
            tokens[free[-2 if goes_back else -1]] = int(rng.integers(boundary))
    return tokens
