#!/usr/bin/env python3
"""Measures varve and llama.cpp on one model, one after the other, and prints the table of docs/performance.md.

PEER is peer.cpp, built against llama.cpp. Without --vram-gib, the memory sizes and llama.cpp's settings are those that
suit the iq2_xs stand-in on a GPU of 48 GB or more. Each program's own output goes to stderr.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

SHORT = "ctx=5120,pp=4096"
ALONE = "ctx=34816,pp=4096"
LONG = "ctx=34816,pp=32768"
CROWD = "seqs=8,ctx=32768,pp=512"


@dataclass(frozen=True)
class Measure:
    name: str
    phase: str
    prompt: int
    clients: int = 1


DECODE = Measure("decode at 4K", "decode", 4096)
LONG_DECODE = Measure("decode at 32K", "decode", 32768)
PROMPT = Measure("prompt, 4K", "prompt", 4096)
LONG_PROMPT = Measure("prompt, 32K", "prompt", 32768)
CLIENTS = Measure("8 clients, total", "decode", 512, 8)


class PeerRun(NamedTuple):
    """The arguments of peer.cpp."""

    cpu_layers: int
    settings: str


class PeerResult(NamedTuple):
    speeds: dict[str, float]
    vram_mib: int


@dataclass(frozen=True)
class Setup:
    name: str
    options: str
    measures: tuple[Measure, ...]
    # Each measure takes the best of the runs that have its prompt and its clients.
    peer: list[PeerRun]


ALL_MEASURES = (DECODE, LONG_DECODE, PROMPT, LONG_PROMPT, CLIENTS)
IQ2_XS_SETUPS = [
    Setup(
        "All in VRAM",
        "--threads 8",
        ALL_MEASURES,
        [PeerRun(0, f"t=8,{run},tg=128") for run in (ALONE, f"{LONG},ub=8192", CROWD)],
    ),
    Setup(
        "24 GiB, 8 threads",
        "--vram-limit-mib 24576 --threads 8",
        ALL_MEASURES,
        [
            PeerRun(48, f"t=8,{ALONE},cache=16800,warm=768,tg=512"),
            PeerRun(48, f"t=8,{LONG},cache=16800"),
            PeerRun(48, f"t=8,{CROWD},ub=2048,cache=17200,warm=512,tg=64"),
        ],
    ),
    Setup(
        "12 GiB, 6 threads",
        "--vram-limit-mib 12288 --threads 6",
        ALL_MEASURES,
        [
            PeerRun(48, f"t=6,{ALONE},ub=512,cache=7400,warm=256,tg=512"),
            PeerRun(48, f"t=6,{ALONE},cache=4500"),
            PeerRun(48, f"t=6,{LONG},cache=4500"),
            PeerRun(48, f"t=6,{CROWD},ub=2048,cache=4900,share=0.15,tg=64"),
        ],
    ),
]


def output(command: list[str]) -> str:
    """What the command printed. A failure costs its own figures and not the others."""
    print("$", *command, file=sys.stderr, flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", file=sys.stderr, flush=True)
    return done.stdout


def measure_varve(varve: str, model: str, setup: Setup) -> dict[Measure, float]:
    prompts = ",".join(map(str, sorted({measure.prompt for measure in setup.measures if measure.clients == 1})))
    sizes = [f"--prompt {prompts} --generate 512"]
    if CLIENTS in setup.measures:
        sizes.append(f"--prompt {CLIENTS.prompt} --clients {CLIENTS.clients} --generate 128")
    speeds = {}
    for size in sizes:
        options = f"--spec 0 --kv fp16 --warmup 256 --json {setup.options} {size}"
        for report in map(json.loads, output([varve, "bench", model, *options.split()]).splitlines()):
            for measure in setup.measures:
                if (measure.prompt, measure.clients) == (report["prompt"], report["clients"]):
                    speeds[measure] = report[f"{measure.phase}_tok_s"]
    return speeds


def measure_peer(peer: str, model: str, runs: list[PeerRun]) -> dict[PeerRun, PeerResult]:
    """Runs with the same placement share one load, which takes longer than they do."""
    placements: dict[int, set[str]] = defaultdict(set)
    for run in runs:
        placements[run.cpu_layers].add(run.settings)
    line = re.compile(r"^(\S+): prompt (\S+) tok/s, decode (\S+) tok/s .* VRAM (\d+) MiB", re.MULTILINE)
    results = {}
    for layers, all_settings in placements.items():
        for settings, prompt, decode, vram in line.findall(output([peer, model, str(layers), *sorted(all_settings)])):
            speeds = {"prompt": float(prompt), "decode": float(decode)}
            results[PeerRun(layers, settings)] = PeerResult(speeds, int(vram))
    return results


def fit_peer(peer: str, model: str, layers: int, limit_mib: int) -> list[PeerRun]:
    """The ways in which llama.cpp can fill the limit: with its expert cache, or with the experts of whole layers.

    A large micro-batch suits prefill, and a small one leaves more room for decode.
    """
    small, large = (f"t=6,{SHORT},ub={batch}" for batch in (512, 4096))
    probes = [PeerRun(0, small), PeerRun(layers, small), PeerRun(layers, large)]
    results = measure_peer(peer, model, probes)
    if len(results) < len(probes):
        raise SystemExit("llama.cpp does not run this model, or the model does not fit this GPU")
    all_mib, small_mib, large_mib = (results[probe].vram_mib for probe in probes)
    layer_mib = max((all_mib - small_mib) / layers, 1)
    runs = []
    for settings, free_mib in ((small, limit_mib - small_mib), (large, limit_mib - large_mib)):
        if free_mib > 0:
            runs.append(PeerRun(max(layers - int(free_mib / layer_mib), 0), f"{settings},tg=64"))
            shares = (0, 0.25) if settings == small else (0,)
            runs += [PeerRun(layers, f"{settings},cache={free_mib},share={share},warm=256,tg=128") for share in shares]
    return runs


def fitted_setups(args: argparse.Namespace) -> list[Setup]:
    limit_mib = args.vram_gib << 10
    layers = int(re.findall(r"^layers +(\d+)", output([args.varve, "inspect", args.model]), re.MULTILINE)[0])
    limited = fit_peer(args.peer, args.model, layers, limit_mib) if args.peer else []
    return [
        Setup("All in VRAM", "--threads 8", (DECODE, PROMPT), [PeerRun(0, f"t=8,{SHORT},tg=128")]),
        Setup(
            f"{args.vram_gib} GiB, 6 threads", f"--vram-limit-mib {limit_mib} --threads 6", (DECODE, PROMPT), limited
        ),
    ]


def is_run_of(run: PeerRun, measure: Measure) -> bool:
    settings = dict(setting.split("=") for setting in run.settings.split(","))
    return (int(settings["pp"]), int(settings.get("seqs", 1))) == (measure.prompt, measure.clients)


def print_table(setups: list[Setup], ours: list[dict[Measure, float]], theirs: dict[PeerRun, PeerResult]) -> None:
    cpu = dict(re.findall(r"^(model name|model)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    print(f"CPU: {cpu['model name']}, model {cpu['model']}\n")
    print("| Setup | Measure | varve | llama.cpp | Ratio | llama.cpp's VRAM, MiB |\n|---|---|--:|--:|--:|--:|")
    for setup, speeds in zip(setups, ours, strict=True):
        for measure, speed in speeds.items():
            results = (theirs[run] for run in setup.peer if run in theirs and is_run_of(run, measure))
            best, vram = max(((result.speeds[measure.phase], result.vram_mib) for result in results), default=(0, 0))
            beside = f"{best:,.0f} | {speed / best:.2f} | {vram:,}" if best else "| |"
            print(f"| {setup.name} | {measure.name} | {speed:,.0f} | {beside} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model", help="the first shard")
    parser.add_argument("--peer", help="leave it out to measure varve alone")
    parser.add_argument(
        "--vram-gib",
        type=int,
        help="for any model: compare all in VRAM and in this much, and search llama.cpp's settings",
    )
    args = parser.parse_args()
    setups = fitted_setups(args) if args.vram_gib else IQ2_XS_SETUPS
    ours = [measure_varve(args.varve, args.model, setup) for setup in setups]
    runs = [run for setup in setups for run in setup.peer]
    print_table(setups, ours, measure_peer(args.peer, args.model, runs) if args.peer else {})


if __name__ == "__main__":
    main()
