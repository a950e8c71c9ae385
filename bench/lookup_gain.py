#!/usr/bin/env python3
"""Measures what prompt lookup gains on a file edit, and what it costs on prose. It needs a trained model.

    lookup_gain.py VARVE MODEL [--rounds N] [ENGINE OPTION]...

Runs with and without drafts take turns, and the best of each counts.
"""

import argparse
import re
import subprocess

NOUNS = [
    "apple",
    "pear",
    "plum",
    "fig",
    "lime",
    "kiwi",
    "date",
    "lemon",
    "mango",
    "melon",
    "pea",
    "yam",
    "nut",
    "oat",
    "bean",
]
FILE = "".join(
    f"def count_{noun}s(basket):\n    total = basket.get('{noun}', {index})\n    return total * {index + 2}\n\n"
    for index, noun in enumerate(NOUNS)
)
PROMPTS = {
    "a 60-line file, repeated with one name changed": (
        f"Repeat this whole file exactly, but rename count_figs to tally_figs.\n\n```python\n{FILE}```"
    ),
    "prose": "Write a long essay on the history of bridges.",
}


def answer(command: list[str]) -> tuple[str, float]:
    """The text, and its tokens per second."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    rate = re.search(r"answer: \d+ tokens, ([\d.]+) tok/s", done.stderr)
    if not rate:
        raise SystemExit(done.stderr)
    return done.stdout, float(rate[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    args, options = parser.parse_known_args()
    for name, prompt in PROMPTS.items():
        command = [args.varve, "run", args.model, prompt, "--temperature", "0", "--max-tokens", "400", *options]
        runs = [answer([*command, "--spec", spec]) for _ in range(args.rounds) for spec in ("0", "auto")]
        if len({text for text, _ in runs}) > 1:
            raise SystemExit(f"{name}: the answers differ")
        plain, drafted = (max(rate for _, rate in runs[first::2]) for first in (0, 1))
        print(f"{name}: {plain:.1f} tok/s without drafts, {drafted:.1f} with, ratio {drafted / plain:.3f}", flush=True)


if __name__ == "__main__":
    main()
