#!/usr/bin/env python3
"""Writes crates/varve-quant/src/codebooks.rs from the `gguf` PyPI package.

The codebooks are constants of the IQ formats, which the ggml project defines.
Run it from anywhere: `pip install gguf && tools/gen_codebooks.py`.
"""

import textwrap
from pathlib import Path
from typing import Any

from gguf import quants

OUTPUT = Path(__file__).resolve().parent.parent / "crates/varve-quant/src/codebooks.rs"

HEADER = """\
//! The codebooks of the IQ formats: constants defined by the ggml project (MIT licence, the ggml authors).
//!
//! Written by `tools/gen_codebooks.py` from the `gguf` Python package; do not edit.
//!
//! An entry holds its first value in its lowest byte. Here it is spelt as a hexadecimal number whose digits
//! in base `levels.len()`, lowest first, choose among the levels.

use crate::grid::{grid_of_4, grid_of_8};
"""

CODEBOOKS: list[tuple[str, Any, str]] = [
    ("IQ2_XXS_GRID", quants.IQ2_XXS, "Eight magnitudes per entry, for `IQ2_XXS`."),
    ("IQ2_XS_GRID", quants.IQ2_XS, "Eight magnitudes per entry, for `IQ2_XS`."),
    ("IQ2_S_GRID", quants.IQ2_S, "Eight magnitudes per entry, for `IQ2_S`."),
    ("IQ3_XXS_GRID", quants.IQ3_XXS, "Four magnitudes per entry, for `IQ3_XXS`."),
    ("IQ3_S_GRID", quants.IQ3_S, "Four magnitudes per entry, for `IQ3_S`."),
    ("IQ1_GRID", quants.IQ1_S, "Eight `i8` of -1, 0 or 1 per entry, for `IQ1_S` and `IQ1_M`."),
]


def render(name: str, quant: Any, summary: str) -> str:
    """One codebook as a Rust static."""
    quant.init_grid()
    count, width = quant.grid_shape
    levels = list(quant.grid_map)
    numbers = [
        sum(levels.index(int(value)) * len(levels) ** place for place, value in enumerate(entry))
        for entry in quant.grid.reshape(count, width)
    ]
    digits = textwrap.fill(
        " ".join(f"{number:x}" for number in numbers), 108, initial_indent="    ", subsequent_indent="    "
    )
    return (
        f"\n/// {summary}\n"
        f"pub static {name}: [u{8 * width}; {count}] = grid_of_{width}(\n"
        f"    &{levels},\n"
        f'    "\n{digits}",\n'
        ");\n"
    )


def main() -> None:
    OUTPUT.write_text(HEADER + "".join(render(*codebook) for codebook in CODEBOOKS))


if __name__ == "__main__":
    main()
