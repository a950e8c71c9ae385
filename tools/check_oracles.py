#!/usr/bin/env python3
"""Runs the committed oracle cases on the CPU, with a build of varve that `cargo test` cannot start.

check_oracles.py [EMULATOR] VARVE
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from serving import ROOT, expect


def check_oracles(varve: Callable[..., Sequence[str | Path]], folder: Path) -> None:
    """`varve` makes a command line of its arguments. The cases are copied into `folder`."""
    for source in sorted((ROOT / "tests/data/oracle/cases").iterdir()):
        case = shutil.copytree(source, folder / source.name)
        settings = json.loads((case / "case.json").read_text())
        runs: list[tuple[str, list[str | Path]]] = [("", []), ("", ["--step", "7"])]
        if (case / "image.png").exists():
            runs.append(("vision_", ["--image", case / "image.png"]))
        for prefix, options in runs:
            files: list[str | Path] = ["--tokens", case / f"{prefix}tokens.txt", "--out", case / "out.npy"]
            subprocess.check_call(varve("logits", case / settings["model"], "--gpu", "none", *files, *options))
            got, wanted = np.load(case / "out.npy"), np.load(case / f"{prefix}logits.npy").astype(np.float64)
            errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            outliers = np.mean(errors > 3 * settings["tolerance"])
            is_close = np.median(errors) <= settings["tolerance"] and outliers <= settings["outliers"]
            expect(f"oracle: {source.name} {options[:1]}, median error {np.median(errors):.1e}", is_close, True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_oracles(lambda *words: [*sys.argv[1:], *words], Path(scratch))
