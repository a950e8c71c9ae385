"""The config.json of a case's checkpoint."""

from typing import Any

from settings import Settings

# By GGUF architecture: the model type and the start of the class names in transformers.
NAMES = {
    "qwen4exp": ("qwen4_exp", "Qwen4Exp"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
}


def make_config(s: Settings, ids: dict[str, int]) -> dict[str, Any]:
    """The checkpoint's config.json, given the ids of the control tokens."""
    model_type, class_name = NAMES[s.architecture]
    text = {
        "model_type": f"{model_type}_text",
        "vocab_size": s.vocab,
        "hidden_size": s.hidden,
        "num_hidden_layers": s.layers,
        "full_attention_interval": s.interval,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 64 / s.head_size,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "hidden_act": "silu",
        "layer_types": ["linear_attention" if (i + 1) % s.interval else "full_attention" for i in range(s.layers)],
        "max_position_embeddings": 262144,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head_size,
        "linear_num_key_heads": s.k_heads,
        "linear_num_value_heads": s.v_heads,
        "linear_key_head_dim": s.state_size,
        "linear_value_head_dim": s.state_size,
        "linear_conv_kernel_dim": 4,
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|endoftext|>"],
        "tie_word_embeddings": s.tied,
        "mtp_num_hidden_layers": 1,
    }
    if s.architecture == "qwen35":
        text["intermediate_size"] = s.shared_width
    else:
        text |= {
            "num_experts": s.experts,
            "num_experts_per_tok": s.top_k,
            "moe_intermediate_size": s.expert_width,
            "shared_expert_intermediate_size": s.shared_width,
        }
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
