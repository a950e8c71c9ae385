"""The shapes and stored types of the cases."""

from dataclasses import dataclass, replace

# Pairs of a pattern on a tensor's GGUF name and type names. The first match wins, and its types
# are used in rotation; one whose block does not divide the row is passed over.
TypeRules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Settings:
    """One case. The default head sizes, the 4 streams and the block size of 4 are those of the real model."""

    types: TypeRules
    seed: int
    architecture: str = "qwen4exp"
    tokens: int = 100
    vocab: int = 384
    hidden: int = 256
    layers: int = 3
    interval: int = 3
    k_heads: int = 2
    v_heads: int = 6
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 256
    state_size: int = 128
    index_heads: int = 4
    budget: int = 16
    sliding_window: int = 20
    experts: int = 5
    top_k: int = 3
    expert_width: int = 256
    shared_width: int = 256  # also of a dense feed-forward block
    low_rank: int = 64
    ple_layer: int = 1
    heads_per_ngram: int = 4
    ngram_base: int = 150
    merged: bool = False
    fuse_gate_up: bool = False
    tied: bool = False  # whether the output matrix is the embedding
    mtp: bool = False  # a draft head, for qwen35moe and qwen35
    vision: bool = False
    tower_width: int = 144
    margin: float = 0.1  # between chosen and rejected experts or blocks, in standard deviations
    tolerance: float = 0.06
    outliers: float = 0.1


# In halves, so that the tolerance is tight, and narrow, so that the files are small.
QWEN35 = Settings(
    seed=9,
    architecture="qwen35",
    tokens=70,
    vocab=288,
    hidden=64,
    layers=2,
    interval=2,
    v_heads=4,
    heads=2,
    kv_heads=1,
    head_size=96,
    state_size=32,
    shared_width=96,
    mtp=True,
    margin=0.02,
    tolerance=0.01,
    outliers=0.02,
    types=(("gate_inp", "F32"), (".", "F16")),
)

PLAIN = replace(QWEN35, mtp=False, heads=4, kv_heads=2, head_size=32, expert_width=32)

PRESETS = {
    "llama": replace(PLAIN, seed=10, architecture="llama", tied=True),
    "gpt-oss": replace(PLAIN, seed=15, architecture="gpt-oss"),
    "inkling2-loop": replace(
        PLAIN,
        seed=16,
        architecture="inkling2_loop",
        tokens=44,
        layers=7,
        interval=3,
        heads=3,
        kv_heads=1,
        sliding_window=12,
        experts=4,
        top_k=2,
        margin=0.05,
        types=(("gate_inp|_conv.weight|_clip|_query|rel_bias", "F32"), (".", "F16")),
    ),
    "qwen3": replace(PLAIN, seed=11, architecture="qwen3", tied=True),
    "qwen3moe": replace(PLAIN, seed=12, architecture="qwen3moe"),
    "qwen3next": replace(QWEN35, seed=13, architecture="qwen3next", mtp=False, expert_width=32),
    "qwen35": replace(QWEN35, tied=True, merged=True),
    "qwen35moe": replace(QWEN35, seed=8, architecture="qwen35moe", expert_width=32, vision=True, tower_width=48),
    "nvfp4": replace(
        QWEN35,
        seed=14,
        architecture="qwen35moe",
        mtp=False,
        head_size=64,
        expert_width=128,
        shared_width=64,
        margin=0.1,
        tolerance=0.06,
        outliers=0.1,
        types=(("gate_inp", "F32"), ("^token_embd", "F16"), (".", "NVFP4")),
    ),
    "k-quants": Settings(
        seed=4,
        merged=True,
        fuse_gate_up=True,
        experts=4,
        top_k=2,
        types=(
            ("gate_inp", "F32"),
            ("ple_conv1d", "F16"),
            ("per_layer_token", "Q4_0"),
            ("^token_embd", "Q4_K"),
            ("^output.weight", "Q6_K"),
            ("hc_.*_up", "Q5_0 Q5_1 Q4_1 Q8_0"),
            ("_exps", "Q6_K Q2_K Q5_K Q3_K Q2_K Q4_K"),
            (".", "Q3_K Q4_K Q2_K Q5_K Q2_K Q6_K Q3_K"),
        ),
    ),
    "i-quants": Settings(
        seed=5,
        types=(
            ("gate_inp", "F32"),
            ("ple_conv1d", "F16"),
            ("per_layer_token|hc_.*_up", "IQ4_NL"),
            ("inject|ssm_alpha|ssm_beta", "BF16"),
            ("^token_embd", "IQ3_S"),
            ("^output.weight", "IQ4_XS"),
            ("_exps", "IQ1_S IQ1_M IQ4_NL IQ2_XXS IQ2_XS IQ4_XS IQ2_S IQ3_XXS IQ3_S"),
            (".", "IQ2_XXS IQ3_XXS IQ1_M IQ2_S IQ4_XS IQ2_XS IQ3_S IQ1_S"),
        ),
    ),
}
