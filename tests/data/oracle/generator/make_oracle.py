#!/usr/bin/env python3
"""Makes a small random model as GGUF, with the logits that transformers gives it.

llama.cpp's converter lays the weights out and ggml rounds them to their stored types. The rounded
values are put back into the transformers model before it runs, so both hold the same weights.
"""

import argparse
import dataclasses
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from config import make_config
from export import Ggml, export, quant_blocks
from picture import NORMALISATION, write_picture
from reference import Reference, make_tokens
from settings import PRESETS, Settings
from vocabulary import CONTROL, make_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What's a varve?\n\n  Größe 你好 2560"},
]


def make_case(settings: Settings, ggml: Ggml, out: Path) -> None:
    """Writes a case's files into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = make_tokenizer(settings.vocab)
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in CONTROL}
    config = make_config(settings, ids)
    reference = Reference(config, settings)
    with tempfile.TemporaryDirectory() as name:
        checkpoint = Path(name)
        tokenizer.save_pretrained(checkpoint)
        (checkpoint / "config.json").write_text(json.dumps(config))
        stored_types = export(reference, settings, checkpoint, ggml, out / "model.gguf")
        if settings.vision:
            (checkpoint / "preprocessor_config.json").write_text(json.dumps(NORMALISATION))
            export(reference, settings, checkpoint, ggml, out / "mmproj.gguf")
            write_picture(reference, settings, ids, out)

    tokens = make_tokens(reference, settings, ids)
    (out / "tokens.txt").write_text(" ".join(map(str, tokens)) + "\n")
    np.save(out / "logits.npy", reference.logits(tokens))
    if settings.mtp:
        np.save(out / "mtp_logits.npy", reference.draft_logits(tokens))
    prompt = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    shapes = dataclasses.asdict(settings)
    del shapes["types"]
    case = {
        "model": "model.gguf",
        "tolerance": shapes.pop("tolerance"),
        "outliers": shapes.pop("outliers"),
        "stored_types": stored_types,
        "settings": shapes,
        "chat": {
            "messages": MESSAGES,
            "prompt": prompt,
            "tokens": tokenizer.encode(prompt),
        },
        "transformers": transformers.__version__,
    }
    lines = (f' "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in case.items())
    (out / "case.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=[*PRESETS, "quant-blocks"])
    parser.add_argument("out", type=Path, help="a folder for a case, a file for quant-blocks")
    parser.add_argument("--ggml", type=Path, required=True, help="libggml-base shared library")
    parser.add_argument("--set", type=json.loads, default={}, help="JSON object of other settings")
    args = parser.parse_args()
    if unknown := set(args.set) - {field.name for field in dataclasses.fields(Settings)}:
        parser.error(f"unknown settings: {sorted(unknown)}")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    if args.preset == "quant-blocks":
        quant_blocks(Ggml(args.ggml), args.out)
    else:
        make_case(
            dataclasses.replace(PRESETS[args.preset], **args.set),
            Ggml(args.ggml),
            args.out,
        )


if __name__ == "__main__":
    main()
