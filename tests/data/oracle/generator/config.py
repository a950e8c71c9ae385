"""The config.json of a case's checkpoint."""

from typing import Any

from settings import Settings
from vocabulary import UNUSED_IDS

# By GGUF architecture: the model type and the start of the class names in transformers.
NAMES = {
    "qwen4exp": ("qwen4_exp", "Qwen4Exp"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen3next": ("qwen3_next", "Qwen3Next"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
    "qwen3": ("qwen3", "Qwen3"),
    "gpt-oss": ("gpt_oss", "GptOss"),
    "inkling2_loop": ("inkling2_loop_text", "Inkling2Loop"),
    "inkling2": ("inkling2_text", "Inkling2"),
    "llama": ("llama", "Llama"),
}
WITH_VISION = ("qwen4exp", "qwen35moe", "qwen35")


def make_config(s: Settings, ids: dict[str, int]) -> dict[str, Any]:
    """The checkpoint's config.json, given the ids of the control tokens."""
    model_type, class_name = NAMES[s.architecture]
    text = {
        "model_type": model_type,
        "vocab_size": s.vocab,
        "hidden_size": s.hidden,
        "num_hidden_layers": s.layers,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head_size,
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|endoftext|>"],
        "tie_word_embeddings": s.tied,
    }
    if s.architecture in ("qwen35", "qwen3", "llama"):
        text["intermediate_size"] = s.shared_width
    elif s.architecture.startswith("inkling2"):
        del text["rope_parameters"]
        text |= inkling_settings(s)
    elif s.architecture == "gpt-oss":
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "truncate": False}
        text |= {
            "num_local_experts": s.experts,
            "num_experts_per_tok": s.top_k,
            "intermediate_size": s.expert_width,
            "sliding_window": s.sliding_window,
            "max_position_embeddings": 32 * 64,
            "rope_parameters": {"rope_theta": 1.5e5, "beta_fast": 4.0, "beta_slow": 1.0, **yarn},
        }
    else:
        text |= {"num_experts": s.experts, "num_experts_per_tok": s.top_k, "moe_intermediate_size": s.expert_width}
    if s.architecture in ("qwen3next", "qwen3moe"):
        text |= {"norm_topk_prob": True, "intermediate_size": s.shared_width}
    if s.architecture in (*WITH_VISION, "qwen3next"):
        text |= hybrid_settings(s)
    if s.architecture == "llama":  # with so short an original context, a few dozen tokens show all three bands
        scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        text["rope_parameters"] = {
            "rope_type": "llama3",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 64,
            **scaling,
        }
    if s.architecture in WITH_VISION:
        return with_vision(text | {"model_type": f"{model_type}_text"}, s, ids)
    return text | {"architectures": [f"{class_name}ForCausalLM"]}


def inkling_settings(s: Settings) -> dict[str, Any]:
    """The limits are so low, and the distances so short, that a few dozen tokens show each of them."""
    loop = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 16, "is_varloop": False}
    return ({"loop_config": loop} if s.architecture == "inkling2_loop" else {}) | {
        "unpadded_vocab_size": s.vocab - UNUSED_IDS,
        "layer_types": ["hybrid_sliding" if (i + 1) % s.interval else "hybrid" for i in range(s.layers)],
        "n_layers_per_attn_res_block": 2,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": 32,
        "sliding_window_size": s.sliding_window,
        "d_rel": 8,
        "rel_extent": s.sliding_window + 4,
        "log_scaling_n_floor": 8,
        "log_scaling_alpha": 0.3,
        "qk_l2_clip_threshold": 5.0,
        "rel_l2_clip_threshold": 2.5,
        "conv_kernel_size": 4,
        "n_routed_experts": s.experts,
        "num_experts_per_tok": s.top_k,
        "moe_intermediate_size": s.expert_width,
        "route_scale": 2.0,
        "mlp_gate_softcap": 1.5,
        "mlp_up_softcap": 2.0,
        "final_logit_softcapping": 12.0,
        "quantization_config": None,
    }


def hybrid_settings(s: Settings) -> dict[str, Any]:
    """The settings of the models in which DeltaNet and attention take turns."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 64 / s.head_size}
    if s.architecture in WITH_VISION:
        rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    shared = {} if s.architecture == "qwen35" else {"shared_expert_intermediate_size": s.shared_width}
    return shared | {
        "full_attention_interval": s.interval,
        "rope_parameters": rope,
        "layer_types": ["linear_attention" if (i + 1) % s.interval else "full_attention" for i in range(s.layers)],
        "linear_num_key_heads": s.k_heads,
        "linear_num_value_heads": s.v_heads,
        "linear_key_head_dim": s.state_size,
        "linear_value_head_dim": s.state_size,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
    }


def with_vision(text: dict[str, Any], s: Settings, ids: dict[str, int]) -> dict[str, Any]:
    """The config of a model that has a vision tower beside the language model `text`."""
    model_type, class_name = NAMES[s.architecture]
    if s.architecture == "qwen4exp":
        text |= {
            "output_gate_type": "sigmoid",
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
        }
    return {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": {
            "depth": 2,
            "hidden_size": s.tower_width,
            "num_heads": 2,
            "intermediate_size": s.tower_width + 64,
            "out_hidden_size": s.hidden,
            "num_position_embeddings": 49,
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "in_channels": 3,
            "hidden_act": "gelu_pytorch_tanh",
        },
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "tie_word_embeddings": s.tied,
    }
