"""The model's settings and a made-up tokenizer, as GGUF metadata."""

import functools
import itertools
import math
import string
from collections.abc import Sequence

from .geometry import (
    ARCH,
    ATTENTION_EVERY,
    CONV_TAPS,
    END_OF_TEXT,
    EXPERT_WIDTH,
    EXPERTS,
    EXPERTS_USED,
    GDN_DIM,
    GDN_K_HEADS,
    GDN_V_HEADS,
    GDN_VALUES,
    HC_RANK,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    IM_END,
    IMAGE_PAD,
    INDEX_DIM,
    INDEX_HEADS,
    INDEX_POOL,
    INDEX_TOP_K,
    KV_HEADS,
    PLE_DIM,
    PLE_HEADS,
    PLE_LAYER,
    PLE_MULTIPLIERS,
    STREAMS,
    VOCAB,
)
from .presets import Preset
from .writer import Metadata, array, scalar, text, texts

SPECIAL_TEXT = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|>
<|box_start|> <|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|>
<|image_pad|> <|video_pad|> <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|>
<|fim_pad|> <|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"""
SPECIAL_TOKENS = SPECIAL_TEXT.split()
CHAT_TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '<|im_start|>' + message.role + '\\n' }}"
    "{%- for part in ([{'text': message.content}] if message.content is string else message.content) %}"
    "{{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{%- endfor %}"
    "{{- '<|im_end|>\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
)


def ngram_head_sizes(rows: int) -> list[int]:
    """As in the real model: the first 16 primes from rows / 16 on."""
    candidates = itertools.count(max(rows // PLE_HEADS, 2))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, PLE_HEADS))


@functools.cache
def tokenizer_metadata(vocab: int = VOCAB) -> Metadata:
    """Byte-level BPE: 256 bytes, then runs of two to four letters, then the special tokens."""
    end_of_text = vocab - (VOCAB - END_OF_TEXT)
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in (*printable, *range(256, 512 - len(printable)))]
    letters = string.ascii_lowercase
    starts = "\u0120" + letters  # U+0120 is the space byte
    runs = ("".join(run) for n in (1, 2, 3) for run in itertools.product(starts, *[letters] * n))
    words = list(itertools.islice(runs, end_of_text - len(tokens)))
    merges = [f"{w[0]} {w[1]}" if len(w) == 2 else f"{w[:2]} {w[2:]}" for w in words]
    normal, control, user_defined, unused = 1, 3, 4, 5
    types = [normal] * end_of_text + [control if t.startswith("<|") else user_defined for t in SPECIAL_TOKENS]
    tokens += words + SPECIAL_TOKENS
    types += [unused] * (vocab - len(tokens))
    tokens += [f"[PAD{i}]" for i in range(len(tokens), vocab)]
    return {
        "tokenizer.ggml.model": text("gpt2"),
        "tokenizer.ggml.pre": text("qwen35"),
        "tokenizer.ggml.tokens": texts(tokens),
        "tokenizer.ggml.token_type": array(types),
        "tokenizer.ggml.merges": texts(merges),
        "tokenizer.ggml.bos_token_id": scalar(end_of_text),
        "tokenizer.ggml.eos_token_id": scalar(end_of_text + IM_END - END_OF_TEXT),
        "tokenizer.ggml.padding_token_id": scalar(end_of_text),
        "tokenizer.ggml.add_bos_token": scalar(False, "?"),
        "tokenizer.chat_template": text(CHAT_TEMPLATE),
    }


def model_metadata(preset: Preset, layers: int, head_sizes: Sequence[int] | None) -> Metadata:
    """Metadata of the trunk, or without `head_sizes` of the MTP-only file."""
    pools = [0 if (layer + 1) % ATTENTION_EVERY else INDEX_POOL for layer in range(layers)]
    if head_sizes is None:
        pools.append(INDEX_POOL)
    model = {
        "block_count": scalar(len(pools)),
        "context_length": scalar(262_144),
        "embedding_length": scalar(HIDDEN),
        "attention.head_count": scalar(HEADS),
        "attention.head_count_kv": scalar(KV_HEADS),
        "attention.key_length": scalar(HEAD_DIM),
        "attention.value_length": scalar(HEAD_DIM),
        "attention.layer_norm_rms_epsilon": scalar(1e-6, "f"),
        "attention.indexer.head_count": scalar(INDEX_HEADS),
        "attention.indexer.key_length": scalar(INDEX_DIM),
        "attention.indexer.top_k": scalar(INDEX_TOP_K),
        "attention.compress_ratios": array(pools),
        "rope.dimension_count": scalar(64),
        "rope.dimension_sections": array([11, 11, 10, 0]),
        "rope.freq_base": scalar(1e7, "f"),
        "expert_count": scalar(EXPERTS),
        "expert_used_count": scalar(EXPERTS_USED),
        "expert_feed_forward_length": scalar(EXPERT_WIDTH),
        "expert_shared_feed_forward_length": scalar(EXPERT_WIDTH),
        "ssm.conv_kernel": scalar(CONV_TAPS),
        "ssm.state_size": scalar(GDN_DIM),
        "ssm.group_count": scalar(GDN_K_HEADS),
        "ssm.time_step_rank": scalar(GDN_V_HEADS),
        "ssm.inner_size": scalar(GDN_VALUES),
        "full_attention_interval": scalar(ATTENTION_EVERY),
        "hyper_connection.count": scalar(STREAMS),
        "hyper_connection.low_rank": scalar(HC_RANK),
    }
    if head_sizes is None:
        model["nextn_predict_layers"] = scalar(1)
        model["attention.recurrent_layers"] = array([pool == 0 for pool in pools], "?")
    else:
        model |= {
            "embedding_length_per_layer_input": scalar(PLE_DIM),
            "ple.layers": array([PLE_LAYER]),
            "ple.ngram_size": scalar(len(PLE_MULTIPLIERS)),
            "ple.heads_per_ngram": scalar(PLE_HEADS // 2),
            "ple.conv_kernel": scalar(CONV_TAPS),
            "ple.eos_token_id": scalar(END_OF_TEXT),
            "ple.image_token_id": scalar(IMAGE_PAD),
            "ple.layer_multipliers": array(PLE_MULTIPLIERS, "Q"),
            "ple.head_offsets": array([0, *itertools.accumulate(head_sizes[:-1])], "Q"),
            "ple.head_vocab_sizes": array(head_sizes, "Q"),
        }
    general = {
        "general.architecture": text(ARCH),
        "general.type": text("model"),
        "general.name": text("Qwen3.8-Flash-Next stand-in (random weights)"),
        "general.file_type": scalar(preset.file_type),
        "general.quantization_version": scalar(2),
    }
    return general | {f"{ARCH}.{key}": value for key, value in model.items()} | tokenizer_metadata()
