"""The type that each tensor has in the published files."""

import zlib
from dataclasses import dataclass

Mix = dict[str, int]  # type -> number of layers that use it


@dataclass(frozen=True)
class Preset:
    label: str
    file_type: int
    default: str  # of every matrix that is not named below
    types: dict[str, str]
    mixes: dict[str, Mix]  # spread over the layers in a fixed, arbitrary order
    exceptions: dict[str, dict[int, str]]  # role -> layer -> type

    def kind(self, role: str, layer: int, ordinal: int) -> str:
        """The type of `role` in `layer`, which is the `ordinal`-th layer to have that role."""
        if role in self.mixes:
            deck = [kind for kind, count in self.mixes[role].items() for _ in range(count)]
            order = sorted(range(len(deck)), key=lambda i: zlib.crc32(f"{i * i}{role}".encode()))
            return deck[order[ordinal]]
        return self.exceptions.get(role, {}).get(layer, self.types.get(role, self.default))


GATE_UP = ("ffn_gate_exps", "ffn_up_exps")
INDEXER = ("indexer.q_proj", "indexer.k_proj")
ROUTERS = ("ffn_gate_inp", "ffn_gate_inp_shexp")
IQ2_XS_LAYERS = dict.fromkeys((1, 4, 9, 10, 11, 14, 18, 19, 25, 29, 30), "IQ2_XXS") | dict.fromkeys(
    (8, 13, 37), "IQ1_M"
)

PRESETS = {
    "iq2_xs": Preset(
        "IQ2_XS",
        20,
        "BF16",
        dict.fromkeys(GATE_UP, "IQ2_S")
        | {"ffn_down_exps": "Q2_0", "token_embd": "IQ4_XS", "output": "IQ4_XS", "ple_conv1d": "F16"},
        {
            "attn_qkv": {"IQ3_S": 1, "IQ4_XS": 35},
            "attn_gate": {"IQ3_S": 11, "IQ4_XS": 22, "Q6_K": 3},
            "ssm_out": {"IQ3_S": 6, "IQ4_XS": 29, "Q6_K": 1},
            "attn_q": {"IQ3_S": 1, "IQ4_XS": 11},
            "attn_k": {"IQ3_S": 1, "IQ4_XS": 8, "Q6_K": 3},
            "attn_v": {"IQ4_XS": 7, "Q6_K": 5},
            "attn_output": {"IQ3_S": 1, "IQ4_XS": 10, "Q6_K": 1},
            "ffn_gate_shexp": {"IQ3_S": 9, "IQ4_XS": 31, "Q6_K": 8},
            "ffn_up_shexp": {"IQ3_S": 14, "IQ4_XS": 26, "Q6_K": 8},
            "ffn_down_shexp": {"IQ4_NL": 36, "Q2_0": 5, "Q8_0": 7},
        },
        dict.fromkeys(GATE_UP, IQ2_XS_LAYERS),
    ),
    "q2_0": Preset(
        "Q2_0",
        41,
        "BF16",
        dict.fromkeys((*GATE_UP, "ffn_down_exps", "ple_key"), "Q2_0")
        | {"token_embd": "Q3_K", "output": "Q5_K", "ple_conv1d": "F16"},
        {  # the published counts are unknown: these are types the file uses, at its total size
            "attn_qkv": {"Q2_0": 2, "Q3_K": 16, "IQ4_XS": 13, "Q4_K": 5},
            "attn_gate": {"Q2_0": 3, "Q3_K": 22, "IQ4_XS": 7, "Q4_K": 4},
            "ssm_out": {"Q3_K": 10, "IQ4_XS": 12, "Q4_K": 9, "Q5_K": 5},
            "attn_q": {"Q2_0": 3, "Q3_K": 5, "IQ4_XS": 4},
            "attn_k": {"Q3_K": 3, "Q4_K": 4, "Q5_K": 2, "Q6_K": 3},
            "attn_v": {"Q4_K": 4, "Q5_K": 3, "Q6_K": 5},
            "attn_output": {"IQ4_XS": 3, "Q4_K": 4, "Q5_K": 3, "Q6_K": 2},
            "ffn_gate_shexp": {"Q2_0": 16, "Q3_K": 18, "IQ4_XS": 8, "Q4_K": 6},
            "ffn_up_shexp": {"Q2_0": 12, "Q3_K": 20, "IQ4_XS": 8, "Q4_K": 8},
            "ffn_down_shexp": {"Q2_0": 16, "Q4_0": 14, "IQ4_NL": 8, "Q5_0": 6, "Q8_0": 4},
        },
        {},
    ),
    "q4_k_xl": Preset(
        "UD-Q4_K_XL",
        15,
        "Q8_0",
        dict.fromkeys(GATE_UP, "Q4_K")
        | dict.fromkeys(INDEXER, "BF16")
        | dict.fromkeys((*ROUTERS, "hc_attn_inject", "hc_ffn_inject"), "F32")
        | dict.fromkeys(("ssm_alpha", "ssm_beta", "ple_conv1d"), "F32")
        | {"ffn_down_exps": "Q5_1"},
        {},
        dict.fromkeys(GATE_UP, {2: "Q5_K"}) | {"ffn_down_exps": dict.fromkeys((2, 4, 30, 46, 47), "Q8_0")},
    ),
    # Only the experts' format is known from published files.
    "nvfp4": Preset(
        "NVFP4",
        39,
        "Q8_0",
        dict.fromkeys((*GATE_UP, "ffn_down_exps"), "NVFP4")
        | dict.fromkeys(INDEXER, "BF16")
        | dict.fromkeys((*ROUTERS, "hc_attn_inject", "hc_ffn_inject", "ssm_alpha", "ssm_beta", "ple_conv1d"), "F32"),
        {},
        {},
    ),
}
MTP_PRESET = Preset("Q8_0", 7, "Q8_0", dict.fromkeys(ROUTERS, "F32"), {}, {})
