"""Writes GGUF files of random tensors, with many processes at once."""

import contextlib
import functools
import itertools
import mmap
import struct
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .blocks import FORMATS
from .tensor import Tensor

Metadata = dict[str, bytes]  # key -> encoded type and value
SCALAR_TYPES = {"H": 2, "I": 4, "i": 5, "f": 6, "?": 7, "Q": 10}  # struct code -> GGUF type
STRING, ARRAY, ALIGNMENT = 8, 9, 32
CHUNK_BYTES, JOB_CHUNKS = 1 << 20, 32
MADV_POPULATE_WRITE = 23  # Linux 5.14


def packed(value: str) -> bytes:
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def scalar(value: float, code: str = "I") -> bytes:
    return struct.pack(f"<I{code}", SCALAR_TYPES[code], value)


def text(value: str) -> bytes:
    return struct.pack("<I", STRING) + packed(value)


def array(values: Sequence[int], code: str = "i") -> bytes:
    return struct.pack(f"<IIQ{len(values)}{code}", ARRAY, SCALAR_TYPES[code], len(values), *values)


def texts(values: Sequence[str]) -> bytes:
    return struct.pack("<IIQ", ARRAY, STRING, len(values)) + b"".join(map(packed, values))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class File:
    path: Path
    metadata: Metadata
    tensors: list[Tensor]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each tensor starts after the header, then where the last one ends."""
        return [0, *itertools.accumulate(aligned(tensor.size) for tensor in self.tensors)]

    @functools.cached_property
    def header(self) -> bytes:
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))]
        parts += [packed(key) + value for key, value in self.metadata.items()]
        for tensor, offset in zip(self.tensors, self.offsets[:-1], strict=True):
            rank, type_id = len(tensor.shape), FORMATS[tensor.kind].type_id
            parts += [packed(tensor.name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, type_id, offset)]
        data = b"".join(parts)
        return data.ljust(aligned(len(data)), b"\0")

    @property
    def size(self) -> int:
        return len(self.header) + self.offsets[-1]

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".partial")


@dataclass(frozen=True)
class Job:
    """Some rows of one tensor. Their bytes depend on the seed, the name and the row alone."""

    path: Path
    tensor: Tensor
    offset: int
    chunks: range  # the first row of each chunk
    seed: int

    def run(self) -> None:
        # Through a mapping, because write() calls on one file take turns.
        row_bytes = self.tensor.row_bytes
        start, end = (self.offset + row * row_bytes for row in (self.chunks.start, self.chunks.stop))
        base = start - start % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "r+b") as file, mmap.mmap(file.fileno(), end - base, offset=base) as view:
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # an older kernel: the pages fault in one by one
                    view.madvise(MADV_POPULATE_WRITE)
            view.seek(start - base)
            for first in self.chunks:
                count = min(self.chunks.step, self.chunks.stop - first)
                view.write(self.tensor.generate(self.seed, first, count).data)


def jobs(file: File, seed: int) -> Iterator[Job]:
    for tensor, offset in zip(file.tensors, file.offsets[:-1], strict=True):
        step = max(CHUNK_BYTES // tensor.row_bytes, 1)
        for first in range(0, tensor.rows, step * JOB_CHUNKS):
            chunks = range(first, min(first + step * JOB_CHUNKS, tensor.rows), step)
            yield Job(file.partial, tensor, len(file.header) + offset, chunks, seed)


def write(files: Sequence[File], seed: int, workers: int) -> None:
    for file in files:
        with open(file.partial, "wb") as out:
            out.write(file.header)
            out.truncate(file.size)
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(Job.run, [job for file in files for job in jobs(file, seed)]))
    for file in files:
        file.partial.replace(file.path)
