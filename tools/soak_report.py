"""What a soak test has seen, and the verdict on it."""

import itertools
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from soak_server import Stall

Json = dict[str, Any]
# What is checked, what was seen, and whether that passes.
Row = tuple[str, str, bool]
# How much a process may grow. The caches of images, which are bounded, take up to 384 MiB of the RAM.
RAM_GROWTH_MIB, VRAM_GROWTH_MIB = 512, 64
LEAST_SPEED = 0.85


@dataclass(frozen=True)
class Answer:
    model: str
    body: Json
    text: str
    timings: Json
    longest_wait_s: float


@dataclass(frozen=True)
class Probe:
    """One model's speed and the server's memory, while no client runs."""

    model: str
    # None before the first client has come, when memory is still far from its level.
    pid: int | None
    prefill_tok_s: float
    decode_tok_s: float
    # Without the prefix cache, which fills up to its budget.
    ram_mib: int
    vram_mib: int | None


class Record:
    def __init__(self) -> None:
        self.started, self.lock = time.monotonic(), threading.Lock()
        self.errors: list[str] = []
        self.stalls: list[str] = []
        self.counts: Counter[str] = Counter()
        # What the options make the test do, so that a count of none is a failure.
        self.expected = ["answers in all", "answers after a hang-up", "answers after the kill"]
        # By the circumstances in which they were given.
        self.answers: dict[str, list[Answer]] = defaultdict(list)
        self.probes: list[Probe] = []
        self.compared = self.differing = 0

    def note(self, text: str) -> None:
        sys.stderr.write(f"{time.monotonic() - self.started:5.0f} s  {text}\n")

    def fail(self, error: BaseException) -> None:
        (self.stalls if isinstance(error, Stall) else self.errors).append(str(error) or repr(error))
        self.note(f"failure: {str(error) or repr(error)}")

    def count(self, name: str, number: int = 1) -> None:
        with self.lock:
            self.counts[name] += number

    def add(self, answer: Answer, circumstances: list[str]) -> None:
        for name in circumstances:
            self.count(f"answers {name}")
            self.answers[name].append(answer)
        self.count("drafts proposed", answer.timings["draft_n"])
        self.count("drafts accepted", answer.timings["draft_n_accepted"])

    def compare(self, what: str, got: Answer, alone: Answer) -> None:
        self.compared += 1
        if got.text != alone.text:
            self.differing += 1
            self.note(f"{got.model}: {what} differs: {got.text!r} and {alone.text!r}; {got.timings}")


def first_of(failures: list[str]) -> str:
    return f"{len(failures)}; the first: {failures[0][:200]}" if failures else "none"


def memory_rows(probes: list[Probe]) -> Iterator[Row]:
    """Each process is compared with itself."""
    lives = [list(life) for pid, life in itertools.groupby(probes, lambda probe: probe.pid) if pid]
    ram = [[probe.ram_mib for probe in life] for life in lives]
    vram = [[probe.vram_mib for probe in life if probe.vram_mib is not None] for life in lives]
    for name, series, allowed in (("RAM", ram, RAM_GROWTH_MIB), ("VRAM", vram, VRAM_GROWTH_MIB)):
        if name == "VRAM" and not any(series):
            yield f"{probes[0].model}: VRAM", "not measured, without nvidia-smi", True
            continue
        seen = "; after a restart ".join(" ".join(map(str, sizes)) for sizes in series)
        growths = [sizes[-1] - sizes[0] for sizes in series if len(sizes) > 1]
        yield (
            f"{probes[0].model}: {name} grows by {allowed} MiB at most",
            seen,
            bool(growths) and max(growths) <= allowed,
        )


def speed_rows(probes: list[Probe]) -> Iterator[Row]:
    prefill, decode = [probe.prefill_tok_s for probe in probes], [probe.decode_tok_s for probe in probes]
    for name, rates in (("prefill", prefill), ("decode", decode)):
        seen = " ".join(f"{rate:.0f}" for rate in rates) + f" tok/s: {rates[-1] / rates[0]:.0%}"
        holds = len(rates) > 1 and rates[-1] >= LEAST_SPEED * rates[0]
        yield f"{probes[0].model}: {name} keeps {LEAST_SPEED:.0%}", seen, holds


def rows(record: Record) -> Iterator[Row]:
    yield "No error", first_of(record.errors), not record.errors
    longest = max((answer.longest_wait_s for answer in record.answers["in all"]), default=0)
    yield "No stall", f"{first_of(record.stalls)}; an answer waited {longest:.1f} s at most", not record.stalls
    equal = f"{record.compared - record.differing} of {record.compared}"
    yield "Answers equal those given alone", equal, record.compared > 0 and not record.differing
    for model in dict.fromkeys(probe.model for probe in record.probes):
        probes = [probe for probe in record.probes if probe.model == model]
        yield from memory_rows(probes)
        yield from speed_rows(probes)
    for name in sorted(record.expected):
        seen = str(record.counts[name])
        if answers := record.answers.get(name.removeprefix("answers ")):
            reused, prefilled = (sum(answer.timings[key] for answer in answers) for key in ("cache_n", "prompt_n"))
            seen += f", with {reused / (reused + prefilled):.0%} of their prompts reused"
        yield name.capitalize(), seen, record.counts[name] > 0
    others = sorted(record.counts.keys() - record.expected)
    yield "Also counted", "; ".join(f"{name}: {record.counts[name]}" for name in others), True


def print_table(record: Record) -> bool:
    """Whether all checks pass."""
    table = list(rows(record))
    print("| Check | Seen | Result |\n|---|---|---|")
    for check, seen, holds in table:
        print(f"| {check} | {seen} | {'ok' if holds else 'FAIL'} |")
    return all(holds for _, _, holds in table)
