"""Writes GGUF files, laid out by llama.cpp's converter and rounded by ggml."""

import ctypes
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from conversion.gpt_oss import GptOssModel
from conversion.inkling2 import Inkling2LoopModel, Inkling2Model
from conversion.llama import LlamaModel
from conversion.qwen import Qwen3_5MoeTextModel, Qwen3_5TextModel, Qwen3Model, Qwen3MoeModel, Qwen3NextModel
from conversion.qwen3vl import Qwen3VLVisionModel
from conversion.qwen4exp import Qwen4ExpTextModel
from gguf.constants import GGML_QUANT_SIZES, GGUFValueType, LlamaFileType
from gguf.constants import GGMLQuantizationType as Kind
from gguf.gguf_reader import GGUFReader
from gguf.gguf_writer import GGUFWriter
from numpy.typing import NDArray
from reference import Reference
from safetensors.torch import save_file
from settings import Settings, TypeRules

Raw = NDArray[np.uint8]
Floats = NDArray[np.float32]
Weights = dict[str, torch.Tensor]
Fields = dict[str, tuple[Any, list[GGUFValueType]]]

BLOCK_TYPES = (
    "F16 BF16 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS "
    "IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4 NVFP4"
)
CONVERTERS = {
    "qwen4exp": Qwen4ExpTextModel,
    "qwen35moe": Qwen3_5MoeTextModel,
    "qwen35": Qwen3_5TextModel,
    "qwen3next": Qwen3NextModel,
    "qwen3moe": Qwen3MoeModel,
    "qwen3": Qwen3Model,
    "gpt-oss": GptOssModel,
    "inkling2_loop": Inkling2LoopModel,
    "inkling2": Inkling2Model,
    "llama": LlamaModel,
}
FIRST_SERIAL = 0x30000000  # the bits of an ordinary float, as are the serial numbers after it


class Ggml:
    """The encoders and decoders of libggml-base."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.quantize = self.library.ggml_quantize_chunk
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self.quantize.restype = ctypes.c_size_t
        self.quantize.argtypes = [
            ctypes.c_int,
            pointer,
            pointer,
            count,
            count,
            count,
            pointer,
        ]

    def encode(self, values: NDArray[Any], kind: Kind) -> Raw:
        """Rounds each row to blocks of `kind`."""
        values = np.ascontiguousarray(values, np.float32)
        block, size = GGML_QUANT_SIZES[kind]
        columns = values.shape[-1]
        raw = np.zeros((*values.shape[:-1], columns // block * size), np.uint8)
        if kind.name == "Q2_0":  # ggml's encoder never emits code 3 and zeroes most weights
            blocks = values.reshape(-1, block)
            scales = blocks.std(1, keepdims=True).astype(np.float16)
            codes = (np.rint(blocks / scales).clip(-1, 2) + 1).astype(np.uint8)
            shifted = codes.reshape(len(scales), -1, 4) << np.arange(0, 8, 2, dtype=np.uint8)
            parts = [scales.view(np.uint8), shifted.sum(-1, dtype=np.uint8)]
            return np.concatenate(parts, 1).reshape(raw.shape)
        importance = np.ones(columns, np.float32)
        rows = values.size // columns
        written = self.quantize(
            kind,
            values.ctypes.data,
            raw.ctypes.data,
            0,
            rows,
            columns,
            importance.ctypes.data,
        )
        assert written == raw.size
        return raw

    def decode(self, raw: Raw, kind: Kind, shape: tuple[int, ...]) -> Floats:
        """The values that blocks of `kind` stand for."""
        floats = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
        name = floats.get(kind.name, "dequantize_row_" + kind.name.lower().replace("_k", "_K"))
        values = np.empty(shape, np.float32)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (raw, values)]
        getattr(self.library, name)(*pointers, ctypes.c_int64(values.size))
        return values


def convert(folder: Path, weights: Weights, s: Settings, name: str) -> GGUFReader:
    """Runs llama.cpp's converter on `weights` and the other checkpoint files in `folder`.

    A `name` that starts with mmproj gets the vision tower, and any other the language model.
    """
    checkpoint = {}
    for key, weight in weights.items():
        if key.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(weight.chunk(2)):
                checkpoint[key.replace(".weight", f".shard_{index}.weight")] = shard.clone()
        else:
            checkpoint[key] = weight.contiguous()
    save_file(checkpoint, folder / "model.safetensors")

    base = CONVERTERS[s.architecture]
    members = {
        "model_arch": base.model_arch,
        "no_mtp": not s.mtp,
        "_SHARED_INPUT_MERGES": base._SHARED_INPUT_MERGES if s.merged else (),
        "set_vocab": base._set_vocab_gpt2,
        "get_vocab_base_pre": lambda *_: "qwen35",  # it recognises only published vocabularies
    }
    converter = Qwen3VLVisionModel if name.startswith("mmproj") else type("Converter", (base,), members)
    # Read through transformers, the config has "full_attention" renamed, and the converter then
    # writes compress ratios of 0. So it is given the plain JSON.
    converter(
        folder,
        LlamaFileType.ALL_F32,
        folder / name,
        hparams=json.loads((folder / "config.json").read_text()),
        eager=True,
        model_name="varve oracle",
        fuse_gate_up_exps=s.fuse_gate_up,
    ).write()
    return GGUFReader(folder / name)


def write_gguf(path: Path, fields: Fields, tensors: dict[str, tuple[Raw, Kind]]) -> None:
    """Writes exactly these keys and tensors."""
    writer = GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, (value, types) in fields.items():
        writer.add_key_value(key, value, *types)
    for name, (raw, kind) in tensors.items():
        writer.add_tensor(name, raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def choose_type(name: str, values: Floats, rules: TypeRules, turns: Counter[str]) -> Kind:
    """The next fitting type of the tensor's rule; `turns` counts how far each rule has rotated."""
    if values.ndim == 1 or re.search("ssm_conv1d|position_embd|bias$", name):
        return Kind.F32
    if re.match(r"v\.|mm\.", name):
        return Kind.F16
    pattern, names = next(rule for rule in rules if re.search(rule[0], name))
    kinds = [Kind[kind] for kind in names.split()]
    for _ in kinds:
        kind = kinds[turns[pattern] % len(kinds)]
        turns[pattern] += 1
        if values.shape[-1] % GGML_QUANT_SIZES[kind][0] == 0:
            return kind
    return Kind.F16


def outer_scales(values: Floats) -> Floats:
    """For a matrix, or for each of a stack, the scale that lets NVFP4's own scales reach 224."""
    scales: Floats = np.abs(values).max(axis=(-2, -1), keepdims=True) / np.float32(6 * 224)
    return scales


def export(reference: Reference, s: Settings, folder: Path, ggml: Ggml, out: Path) -> list[str]:
    """Writes the model or its tower to `out`, rounds its weights to what it stores, and returns the types used."""
    weights = reference.weights
    matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1}
    flat = torch.cat([weight.flatten() for weight in matrices.values()])
    sizes = [weight.numel() for weight in matrices.values()]
    # A second conversion, of weights whose bits are their serial numbers, shows where each went.
    serials = torch.arange(FIRST_SERIAL, FIRST_SERIAL + len(flat), dtype=torch.int32)
    numbered = dict(weights)
    for name, chunk in zip(matrices, serials.view(torch.float32).split(sizes), strict=True):
        numbered[name] = chunk.view(weights[name].shape).clone()
    converted = convert(folder, reference.as_published(weights), s, f"{out.stem}-values.gguf")
    places = {
        t.name: t.data for t in convert(folder, reference.as_published(numbered), s, f"{out.stem}-places.gguf").tensors
    }

    turns: Counter[str] = Counter()
    tensors = {}
    for tensor in converted.tensors:
        values = np.array(tensor.data, np.float32)
        kind = choose_type(tensor.name, values, s.types, turns)
        scales = outer_scales(values) if kind.name == "NVFP4" else np.ones(1, np.float32)
        raw = ggml.encode(values / scales, kind)
        tensors[tensor.name] = raw, kind
        if kind.name == "NVFP4":  # the tensors that the converter takes from a ModelOpt checkpoint
            for ending, factors in (("scale", scales), ("input_scale", 3 * scales)):
                tensors[tensor.name.replace("weight", ending)] = factors.ravel().view(np.uint8), Kind.F32
        if kind != Kind.F32:
            where = torch.from_numpy(places[tensor.name].view(np.int32).ravel() - FIRST_SERIAL).long()
            is_weight = where >= 0  # the others are the zeros that pad a table
            assert np.array_equal(flat[where[is_weight]].numpy(), values.ravel()[is_weight]), tensor.name
            decoded = torch.from_numpy((ggml.decode(raw, kind, values.shape) * scales).ravel())
            flat[where[is_weight]] = decoded[is_weight]
    for weight, chunk in zip(matrices.values(), flat.split(sizes), strict=True):
        weight.copy_(chunk.view(weight.shape))

    fields = {
        key: (field.contents(), field.types)
        for key, field in converted.fields.items()
        if not re.match(r"GGUF\.|general\.file_type", key)
    }
    if ratios := fields.get("qwen4exp.attention.compress_ratios"):
        assert ratios[0][s.interval - 1] == 4
    if not s.merged:  # published files give the layer pattern only as an interval
        fields.pop(f"{s.architecture}.attention.recurrent_layers", None)
    write_gguf(out, fields, tensors)
    return ["F32", *sorted({kind.name for _, kind in tensors.values()} - {"F32"})]


def quant_blocks(ggml: Ggml, path: Path) -> None:
    """Writes six rows of 512 values in every type, each with ggml's decoding as `NAME.f32`."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name in BLOCK_TYPES.split():
        kind = Kind[name]
        values = rng.standard_normal((6, 512))
        values = values * np.exp(rng.standard_normal((6, 32))).repeat(16, 1) * 0.05
        values[1] += 0.1
        values[2] *= 0.003  # reaches subnormal F16 scales
        raw = ggml.encode(values, kind)
        if name not in ("F16", "BF16"):
            for row in raw[4:]:
                randomise(row, kind, ggml, rng)
        tensors[name] = raw, kind
        tensors[f"{name}.f32"] = (
            ggml.decode(raw, kind, values.shape).view(np.uint8),
            Kind.F32,
        )
    write_gguf(
        path,
        {"general.architecture": ("quant-blocks", [GGUFValueType.STRING])},
        tensors,
    )


def randomise(row: Raw, kind: Kind, ggml: Ggml, rng: np.random.Generator) -> None:
    """Fills a row with random bytes of moderate value, to reach codes that encoders avoid."""
    while True:
        row[:] = rng.integers(256, size=len(row))
        if np.abs(ggml.decode(row, kind, (512,))).max() < 1e8:
            return
        if kind.name == "MXFP4":
            row[::17] = rng.integers(110, 135, size=16)
            return
