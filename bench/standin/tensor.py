"""A random tensor, any rows of which can be generated on their own."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from .blocks import FORMATS, Bytes, encode_floats, random_blocks


@dataclass(frozen=True)
class Gain:
    """Multiplies the RMS of a rectangle of a matrix; `columns` must fall on block edges."""

    factor: float
    rows: slice | None = None
    columns: slice | None = None


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # ggml order: the row length first
    kind: str
    rms: float
    mean: float | tuple[float, ...] = 0.0  # float types only
    gains: tuple[Gain, ...] = ()
    shared_columns: int = 0  # this many leading weights are the same in every row
    shared_gain: float = 1.0  # their RMS, relative to the others

    @property
    def rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        fmt = FORMATS[self.kind]
        return self.shape[0] // fmt.weights * fmt.size

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def generate(self, seed: int, first: int, count: int) -> Bytes:
        """The bytes of rows first..first+count."""
        step = FORMATS[self.kind].weights
        key = zlib.crc32(self.name.encode())
        rng = np.random.Generator(np.random.SFC64([seed, key, first + 1]))
        rms = np.full((count, self.shape[0] // step), self.rms, np.float32)
        for gain in self.gains:
            rows, columns = gain.rows or slice(0, self.rows), gain.columns or slice(0, self.shape[0])
            top, bottom = max(rows.start - first, 0), max(rows.stop - first, 0)
            rms[top:bottom, columns.start // step : columns.stop // step] *= gain.factor
        if step == 1:
            values = rng.standard_normal(rms.shape, np.float32) * rms + np.asarray(self.mean, np.float32)
            return encode_floats(self.kind, values).reshape(-1)
        blocks = random_blocks(self.kind, rms, rng)
        if shared := self.shared_columns // step:
            # One block's RMS varies a lot by chance and sets the routing skew, so it ignores the seed.
            common = np.random.Generator(np.random.SFC64([1, key, 0]))
            like = np.full((1, shared), self.rms * self.shared_gain, np.float32)
            blocks[:, :shared] = random_blocks(self.kind, like, common)
        return blocks.reshape(-1)


def matrix(name: str, shape: tuple[int, ...], kind: str, gain: float = 1.0) -> Tensor:
    """A matrix that multiplies the RMS of its input by `gain`."""
    return Tensor(f"{name}.weight", shape, kind, gain / math.sqrt(shape[0]))


def norm(name: str, length: int) -> Tensor:
    return Tensor(f"{name}.weight", (length,), "F32", 0.1, 1.0)
