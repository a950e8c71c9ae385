#!/usr/bin/env python3
"""Checks a trained model against what transformers recorded for it.

    check_trained.py VARVE [RECORD.json] [--model MODEL] [ENGINE OPTION]...

Each recorded prompt must tokenize to its recorded ids. The recorded answers are then fed back, once as a
prompt and once as decode rows, and varve must pick the recorded token in at least 92 of 96 steps. A record is
written by record_trained.py, and the default is granite.json beside this script. It holds the prompts, and names the
version of transformers and the repository, which is the default model and is downloaded if it is absent.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEFAULT_RECORD = Path(__file__).with_name("granite.json")
CATALOGUE_NAMES = {"ibm-granite/granite-3.1-1b-a400m-instruct": "granite"}
REQUIRED_SHARE = (92, 96)
PHASES = {"prefill": [], "decode": ["--step", "1"]}


@dataclass(frozen=True)
class Record:
    prompt: str
    prompt_tokens: list[int]
    answer_tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Varve:
    binary: str
    model: str
    options: list[str]

    def tokenize(self, text: str) -> list[int]:
        output = subprocess.check_output([self.binary, "tokenize", self.model], input=text.encode())
        return [int(word) for word in output.split()]

    def last_logits(self, tokens: list[int], rows: int, phase: list[str]) -> NDArray[np.float32]:
        with tempfile.TemporaryDirectory() as folder:
            ids, out = Path(folder, "ids.txt"), Path(folder, "logits.npy")
            ids.write_text(" ".join(map(str, tokens)))
            files = ["--tokens", str(ids), "--out", str(out), "--last", str(rows)]
            subprocess.check_call([self.binary, "logits", self.model, *files, *phase, *self.options])
            logits: NDArray[np.float32] = np.load(out)
            return logits


def read_records(path: Path) -> list[Record]:
    return [
        Record(p["prompt"], p["prompt_tokens"], p["greedy_tokens"], [step[0][1] for step in p["top5"]])
        for p in json.loads(path.read_text())["prompts"]
    ]


def take_record(words: list[str]) -> Path:
    """Removes the record from among the engine's options. argparse would mistake an option's value for it."""
    for at, word in enumerate(words):
        if not word.startswith("-") and (at == 0 or word.endswith(".json")):
            return Path(words.pop(at))
    return DEFAULT_RECORD


def check_picks(varve: Varve, records: list[Record], phase: str) -> bool:
    agreed, steps, worst = 0, 0, 0.0
    for record in records:
        tokens = record.prompt_tokens + record.answer_tokens[:-1]
        logits = varve.last_logits(tokens, len(record.answer_tokens), PHASES[phase])
        for row, token, logprob in zip(logits, record.answer_tokens, record.logprobs, strict=True):
            shifted = row - row.max()
            agreed += int(row.argmax()) == token
            steps += 1
            worst = max(worst, abs(float(shifted[token]) - math.log(np.exp(shifted).sum()) - logprob))
    print(f"{phase}: {agreed} of {steps} picks agree; logprobs are off by at most {worst:.3f}")
    required, of = REQUIRED_SHARE
    return steps > 0 and agreed * of >= required * steps


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", metavar="VARVE")
    parser.add_argument("--model")
    args, options = parser.parse_known_args()
    path = take_record(options)
    records = read_records(path)
    repository = json.loads(path.read_text())["model"]
    varve = Varve(args.binary, args.model or CATALOGUE_NAMES.get(repository, repository), options)
    tokenized = sum(varve.tokenize(record.prompt) == record.prompt_tokens for record in records)
    print(f"{tokenized} of {len(records)} prompts tokenize as recorded")
    picks = [check_picks(varve, records, phase) for phase in PHASES]
    passed = tokenized == len(records) and all(picks)
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
