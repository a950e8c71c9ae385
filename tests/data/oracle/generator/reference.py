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
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import MtpLayer
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

Picture = dict[str, torch.Tensor]  # the model's arguments for one

# Matrices are N(0, gain^2 / fan_in). The gains keep every gate away from both saturation and its
# midpoint, and make each branch add about as much to the residual as is already there.
GAINS = [
    (r"visual|mtp\.fc", 1.0),
    ("mix_weight_down", 6.0),
    ("mix_weight_up", 1.5),
    ("block_inject", 4.0),
    ("o_proj", 3.5),
    ("out_proj", 1.2),
    ("shared_expert.down", 2.0),
    ("down_proj", 1.5),
    (r"mlp\.(gate|router)\.", 3.0),
    ("lm_head", 5.0),
    (r"ple\.conv1d", 0.7),
    (r"conv1d|ple\.", 1.0),
    (".", 2.0),
]
# Inkling's residual starts anew in each group of layers. With the usual gains, rounding the keys and values to
# halves would move its logits by several percent.
INKLING_GAINS = [
    (r"relative_position_bias\.proj", 1.8),
    (r"o_proj\.linear", 2.0),
    (r"mlp\.gate\.", 1.2),
    (r"_gate_proj|weight_proj|experts\.down", 0.5),
    ("lm_head", 5.0),
    (".", 1.0),
]
MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
ZERO_CENTRED_NORMS = ("qwen4exp", "qwen35moe", "qwen35", "qwen3next")  # these multiply by 1 + weight
SETTLED_AT_A_TIME = 8
MAX_REDRAWS = 2000


def draw(name: str, shape: tuple[int, ...], s: Settings) -> NDArray[np.float64]:
    """The random values of one weight; they depend only on its name and the seed."""
    rng = np.random.default_rng([s.seed, zlib.crc32(name.encode())])
    values = rng.standard_normal(shape)
    if name.endswith("A_log"):  # memories from about 1 to about 100 tokens long
        return rng.permutation(np.linspace(math.log(0.015), 0.0, shape[0]))
    if name.endswith("sinks"):  # about as much weight as all of a window's tokens
        return 2 * values + 8
    if name.endswith("experts.gate_up_proj_bias"):  # many values reach gpt-oss's clamp of 7
        return 5 * values
    if name.endswith("norm.scale"):
        return 1 + 0.3 * values
    if name.endswith(".query"):
        return 0.75 * values
    if name.endswith("static_weight"):
        return 0.5 * values
    if name.endswith("bias"):
        return values * (0.5 if "dt_bias" in name else 0.2)
    if len(shape) == 1:
        values *= 0.25
        if re.search(r"[qk]_(layer)?norm", name):  # the rotated dimensions carry much of each score
            values[:64] += 0.7
        return values + 1 if re.search("visual|linear_attn.norm", name) else values
    if re.search("embed_tokens|ngram_embedding|pos_embed", name):
        return values
    gains = INKLING_GAINS if s.architecture.startswith("inkling2") else GAINS
    gain = next(gain for pattern, gain in gains if re.search(pattern, name))
    return values * gain / math.sqrt(math.prod(shape[1:]) if "patch_embed" in name else shape[-1])


class Reference:
    """The transformers model, its draft head, and their weights."""

    def __init__(self, config: dict[str, Any], s: Settings) -> None:
        parsed = AutoConfig.for_model(**copy.deepcopy(config))
        parsed._attn_implementation = parsed._experts_implementation = "eager"
        has_tower = "vision_config" in config
        kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        self.model = kind.from_config(parsed).float().eval()
        self.text = self.model.model.language_model if has_tower else self.model.model
        self.weights: dict[str, torch.Tensor] = dict(self.model.state_dict())
        if s.tied:
            del self.weights["lm_head.weight"]
        self.head: Any = None
        if s.mtp:
            self.head = MtpLayer(self.text.config, type(self.text.layers[0]), type(self.text.norm), s.interval - 1)
            for name, weight in self.head.eval().state_dict().items():
                part, rest = name.split(".", 1)
                self.weights[f"mtp.{MTP_NAMES[part]}.{rest}"] = weight
        for name, weight in self.weights.items():
            if weight.is_floating_point():
                weight.copy_(torch.from_numpy(draw(name, tuple(weight.shape), s)))
                if name.endswith("norm.weight") and s.architecture not in ZERO_CENTRED_NORMS:
                    weight += 1

    def as_published(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`weights` in the layout of the published checkpoint, where that is not the model's own."""
        is_inkling = self.model.config.model_type.startswith("inkling2")
        return dict(revert_weight_conversion(self.model, dict(weights))) if is_inkling else weights

    def logits(self, tokens: list[int], picture: Picture | None = None) -> NDArray[np.float32]:
        """The logits after every token."""
        output = self.model(input_ids=torch.tensor([tokens]), use_cache=False, **picture or {})
        return np.asarray(output.logits[0].numpy())

    def draft_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """The draft head's logits from each token but the last, given the one after it."""
        ids, count = torch.tensor([tokens]), len(tokens) - 1
        hidden = self.text(input_ids=ids, use_cache=False).last_hidden_state[:, :-1]
        following = self.text.embed_tokens(ids[:, 1:])
        rope = self.text.rotary_emb(following, torch.arange(1, count + 1).expand(3, 1, -1))
        mask = torch.full((1, 1, count, count), -math.inf).triu(1)
        return np.asarray(self.model.lm_head(self.head(following, hidden, rope, mask, None, None))[0].numpy())

    def margins(self, tokens: list[int], picture: Picture | None = None) -> NDArray[np.float32]:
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
            biases = getattr(router, "e_score_correction_bias", None)
            scores = output[0] if biases is None else output[0].sigmoid() + biases
            note(scores, router.top_k, scores.std())

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(modeling, "select_topk_indices", select))
            for module in [*self.model.modules(), *(self.head.modules() if self.head else [])]:
                if type(module).__name__.endswith("TopKRouter"):
                    stack.enter_context(module.register_forward_hook(after_router))
            self.logits(tokens, picture)
            if self.head and not picture:
                self.draft_logits(tokens)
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
