#!/usr/bin/env python3
"""Measures varve and llama.cpp on one model, one after the other, and prints the table of docs/performance.md.

PEER is peer.cpp, built against llama.cpp. The memory sizes suit the iq2_xs stand-in on a GPU of 48 GB or more.
Each program's own output goes to stderr.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Setup:
    name: str
    options: str
    # llama.cpp's setting for each measure: the layers whose experts stay in RAM, and a run.
    peer: dict[Measure, tuple[int, str]]


SETUPS = [
    Setup(
        "All in VRAM",
        "--threads 8",
        {
            DECODE: (0, f"t=8,{ALONE},tg=128"),
            LONG_DECODE: (0, f"t=8,{LONG},ub=8192,tg=128"),
            PROMPT: (0, f"t=8,{ALONE},tg=128"),
            LONG_PROMPT: (0, f"t=8,{LONG},ub=8192,tg=128"),
            CLIENTS: (0, f"t=8,{CROWD},tg=128"),
        },
    ),
    Setup(
        "24 GiB, 8 threads",
        "--vram-limit-mib 24576 --threads 8",
        {
            DECODE: (48, f"t=8,{ALONE},cache=16800,warm=768,tg=512"),
            PROMPT: (48, f"t=8,{ALONE},cache=16800,warm=768,tg=512"),
            LONG_PROMPT: (48, f"t=8,{LONG},cache=16800"),
            CLIENTS: (48, f"t=8,{CROWD},ub=2048,cache=17200,warm=512,tg=64"),
        },
    ),
    Setup(
        "12 GiB, 6 threads",
        "--vram-limit-mib 12288 --threads 6",
        {
            DECODE: (48, f"t=6,{ALONE},ub=512,cache=7400,warm=256,tg=512"),
            PROMPT: (48, f"t=6,{ALONE},cache=4500"),
            LONG_PROMPT: (48, f"t=6,{LONG},cache=4500"),
            CLIENTS: (48, f"t=6,{CROWD},ub=2048,cache=4900,share=0.15,tg=64"),
        },
    ),
]


def output(command: list[str]) -> str:
    """What the command printed. A failure costs its own figures and not the others."""
    print("$", *command, file=sys.stderr, flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", file=sys.stderr, flush=True)
    return done.stdout


def measure_varve(varve: str, model: str, setup: Setup) -> dict[Measure, float]:
    speeds = {}
    for sizes in ("--prompt 4096,32768 --generate 512", "--prompt 512 --clients 8 --generate 128"):
        options = f"--spec 0 --kv fp16 --warmup 256 --json {setup.options} {sizes}"
        for report in map(json.loads, output([varve, "bench", model, *options.split()]).splitlines()):
            for measure in (DECODE, LONG_DECODE, PROMPT, LONG_PROMPT, CLIENTS):
                if (measure.prompt, measure.clients) == (report["prompt"], report["clients"]):
                    speeds[measure] = report[f"{measure.phase}_tok_s"]
    return speeds


def measure_peer(peer: str, model: str) -> dict[tuple[int, str], dict[str, float]]:
    """Runs with the same placement share one load, which takes longer than they do."""
    runs: dict[int, set[str]] = defaultdict(set)
    for layers, run in (setting for setup in SETUPS for setting in setup.peer.values()):
        runs[layers].add(run)
    speeds = {}
    for layers in runs:
        text = output([peer, model, str(layers), *sorted(runs[layers])])
        for run, prompt, decode in re.findall(r"^(\S+): prompt (\S+) tok/s, decode (\S+) tok/s", text, re.MULTILINE):
            speeds[layers, run] = {"prompt": float(prompt), "decode": float(decode)}
    return speeds


def print_table(ours: list[dict[Measure, float]], theirs: dict[tuple[int, str], dict[str, float]]) -> None:
    cpu = dict(re.findall(r"^(model name|model)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    print(f"CPU: {cpu['model name']}, model {cpu['model']}\n")
    print("| Setup | Measure | varve | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    for setup, speeds in zip(SETUPS, ours, strict=True):
        for measure, speed in speeds.items():
            other = theirs.get(setup.peer.get(measure, (0, "")), {}).get(measure.phase)
            beside = f"{other:,.0f} | {speed / other:.2f}" if other else "|"
            print(f"| {setup.name} | {measure.name} | {speed:,.0f} | {beside} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model", help="the first shard")
    parser.add_argument("--peer", help="leave it out to measure varve alone")
    args = parser.parse_args()
    ours = [measure_varve(args.varve, args.model, setup) for setup in SETUPS]
    theirs = measure_peer(args.peer, args.model) if args.peer else {}
    print_table(ours, theirs)


if __name__ == "__main__":
    main()
