#!/usr/bin/env python3
"""Checks that `varve doctor --self-test MODEL` passes trained models, and fails Granite with misread tensors.

    check_self_test.py VARVE [ENGINE OPTION]...

It downloads Granite and SmolLM2 if they are absent, and damages a temporary copy of Granite. Each run prints a row of
the table in docs/models.md.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
Damage = Callable[[Values], Values]

TRAINED = ["granite", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MATRICES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_down_exps"]
LAYER_NORMS = ["attn_norm", "ffn_norm"]


def transposed(values: Values) -> Values:
    return np.swapaxes(values, -1, -2).reshape(values.shape)


def plus_one(values: Values) -> Values:
    """A norm's weights as a reader gets them who takes w for the w of 1 + w."""
    return values + np.float32(1)


def minus_one(values: Values) -> Values:
    """The opposite mistake."""
    return values - np.float32(1)


def ignored(values: Values) -> Values:
    return np.ones_like(values)


# The end of the tensors' names, and what happens to them. Each must fail.
CASES: list[tuple[str, Damage]] = [
    *((matrix, transposed) for matrix in MATRICES),
    *((norm, damage) for norm in LAYER_NORMS for damage in (plus_one, minus_one)),
    ("blk.0.attn_norm", plus_one),
    ("blk.0.ffn_norm", ignored),
]
# These show what the test cannot see, and may go either way.
MILD_CASES: list[tuple[str, Damage]] = [("blk.12.attn_norm", plus_one), ("blk.12.attn_norm", ignored)]


@contextmanager
def damaged(path: Path, name: str, damage: Damage) -> Iterator[None]:
    """Changes the tensors in the file, and then restores them."""
    tensors = [it for it in gguf.GGUFReader(path, "r+").tensors if f".{it.name}".endswith(f".{name}.weight")]
    if not tensors:
        sys.exit(f"Granite has no tensor {name}")
    originals = [tensor.data.copy() for tensor in tensors]
    for tensor in tensors:
        tensor.data[...] = gguf.quantize(damage(gguf.dequantize(tensor.data, tensor.tensor_type)), tensor.tensor_type)
    yield
    for tensor, original in zip(tensors, originals, strict=True):
        tensor.data[...] = original


def passes(varve: str, model: str, options: list[str], label: str) -> bool:
    run = subprocess.run([varve, "doctor", "--self-test", model, *options], capture_output=True, text=True)
    has_failed = run.returncode == 1 and "please post" in run.stderr
    if run.returncode != 0 and not has_failed:
        sys.exit(f"{label}: the test did not run:\n{run.stdout}{run.stderr}")
    scores = [" / ".join(re.findall(pattern, run.stdout)) for pattern in (r"([\d.]+) bits", r"(\d+) of \d+ words")]
    print(f"| {label} | {scores[0]} | {scores[1]} | {'fails' if has_failed else 'passes'} |", flush=True)
    return not has_failed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", metavar="VARVE")
    args, options = parser.parse_known_args()
    wrong = [model for model in TRAINED if not passes(args.binary, model, options, model)]

    with tempfile.TemporaryDirectory() as folder:
        granite = subprocess.check_output([args.binary, "pull", "granite"], text=True).strip()
        copy = Path(shutil.copyfile(granite, Path(folder, "granite.gguf")))

        def goes_unnoticed(name: str, damage: Damage) -> bool:
            with damaged(copy, name, damage):
                return passes(args.binary, str(copy), options, f"{name} {damage.__name__}")

        wrong += [f"{name} {damage.__name__}" for name, damage in CASES if goes_unnoticed(name, damage)]
        for name, damage in MILD_CASES:
            goes_unnoticed(name, damage)

    print(f"FAIL: wrong verdicts for {', '.join(wrong)}" if wrong else "PASS")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
