#!/usr/bin/env python3
"""Puts a server through a day's use in a quarter of an hour, prints a table of checks, and exits with 1 if one fails.

    soak.py VARVE MODEL [MODEL] [OPTION]... [-- OPTION OF varve serve...]

Several clients replay a coding agent's session, hang up and return. They show the first model images if it has a vision
encoder, and go to the second model and back, which must take a swap. Half-way the server is killed and started again.
In each visit to a model the clients pause, and its speed and the memory are measured. At the end some answers are asked
for again, alone and without the prefix cache. Linux only.
"""

import argparse
import contextlib
import random
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from serving import ROOT, resident_mib
from soak_clients import Clients, answer, as_failures, reads_images
from soak_report import Answer, Probe, Record, print_table
from soak_server import Failure, ServerProcess, imitated_pc

sys.path.append(str(ROOT / "bench"))
from replay_agent import Session
from swap_models import used_vram_mib

# The visits in each of the server's two lives: the model's index, and the share of the time.
VISITS = [(0, 0.25), (1, 0.125), (0, 0.25), (1, 0.125), (0, 0.25)]
# A conversation gives its VRAM back when so many requests have not used it.
STALE_AFTER_REQUESTS = 16
PROBE_RUNS, PROBE_PROMPT_TOKENS, PROBE_ANSWER_TOKENS = 3, 4096, 128


class Soak:
    def __init__(self, server: ServerProcess, record: Record) -> None:
        self.server, self.record, self.args = server, record, server.args
        self.vram_before_mib = used_vram_mib()
        self.first_probes: dict[str, Answer] = {}
        server.start()
        self.models = [model["id"] for model in server.api().ask("/v1/models")["data"]]
        if len(self.models) > 1:
            record.expected += ["swaps", "answers after a swap"]
        if reads_images(server.api(), 0):
            record.expected.append("answers with an image")
        if any(option.startswith("--mtp") for option in self.args.options):
            record.expected.append("drafts proposed")
        self.clients = Clients(server, record, self.models)

    def kill_and_restart(self) -> None:
        self.clients.pause()
        self.record.note(f"kill -9; open requests: {self.clients.running}")
        self.server.kill()
        self.clients.wait_until_idle()
        self.server.start()
        self.record.note("ready again")

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """A server that has died or hangs is replaced, so that one fault does not hide the others."""
        try:
            with as_failures():
                yield
        except Failure as failure:
            self.record.fail(failure)
            if self.server.process and self.server.process.poll() is not None:
                self.record.note(f"the server's exit status is {self.server.process.returncode}")
            self.kill_and_restart()

    def probe(self, model: str, is_first: bool = False) -> None:
        api = self.server.api(model)
        for number in range(STALE_AFTER_REQUESTS + 1):
            answer(api, {"messages": [{"role": "user", "content": str(number)}], "max_tokens": 1})
        text = Session(api, self.args.seed, 0).text(min(PROBE_PROMPT_TOKENS, self.args.tokens))
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": PROBE_ANSWER_TOKENS}
        runs = [answer(api, body | {"temperature": 1, "seed": 1, "cache_prompt": False}) for _ in range(PROBE_RUNS)]
        self.record.compare("the answer that is timed", runs[-1], self.first_probes.setdefault(model, runs[0]))
        # The first run warms the expert cache, and other programs can only slow a run.
        prefill, decode = (max(run.timings[f"{key}_per_second"] for run in runs) for key in ("prompt", "predicted"))
        cache_mib, pid = self.server.prefix_cache_mib(), self.server.pid
        ram_mib, vram_mib = resident_mib(pid) - cache_mib, used_vram_mib()
        if vram_mib is not None and self.vram_before_mib is not None:
            vram_mib -= self.vram_before_mib
        self.record.probes.append(Probe(model, None if is_first else pid, prefill, decode, ram_mib, vram_mib))
        self.record.note(
            f"{model}: prefill {prefill:.0f} tok/s, decode {decode:.1f} tok/s, VRAM {vram_mib or 'n/a'} MiB, "
            f"RAM {ram_mib} MiB and {cache_mib} MiB of prefix cache; {self.record.counts['answers in all']} answers"
        )

    def serve_clients(self, model: str, until: float) -> None:
        """Goes on past that time if a slow load has taken it all. A server that has exited ends the wait."""
        self.clients.resume(model)
        while self.server.pid and (time.monotonic() < until or self.clients.ended < self.args.clients):
            time.sleep(0.1)

    def visit(self, model: str, until: float, is_last: bool) -> None:
        """The probe comes in the middle, so that swaps and the kill meet running requests."""
        self.server.chill_disk()
        with self.recovering():
            self.serve_clients(model, until if is_last else (time.monotonic() + until) / 2)
            self.clients.pause()
            self.clients.wait_until_idle()
            self.probe(model)
            if not is_last:
                self.serve_clients(model, until)

    def compare_alone(self) -> None:
        """No history holds the model's own output, so all that was reused had been prefilled, and must give the bits
        of a run that reuses nothing."""
        rng = random.Random(self.args.seed)
        for model in self.models:
            for circumstance, answers in self.record.answers.items():
                own = [each for each in answers if each.model == model]
                for got in rng.sample(own, min(self.args.samples, len(own))):
                    with self.recovering():
                        alone = answer(self.server.api(model), got.body | {"cache_prompt": False})
                        self.record.compare(f"one of the answers {circumstance}", got, alone)

    def run(self) -> None:
        with self.recovering():
            self.probe(self.models[0], is_first=True)
        until = time.monotonic()
        for is_restarted in (False, True):
            if is_restarted:
                self.clients.resume(self.models[0])
                while not self.clients.running:
                    time.sleep(0.001)
                self.kill_and_restart()
            for number, (index, share) in enumerate(VISITS, 1):
                until += share * self.args.seconds / 2
                self.visit(self.models[index % len(self.models)], until, is_restarted and number == len(VISITS))
        self.record.note("asking again, alone")
        self.compare_alone()
        self.server.stop()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="one or two GGUFs, or their folders")
    for flag, default, meaning in (
        ("--seconds", 900, "for how long the clients work"),
        ("--clients", 4, "the Nth has histories of an Nth of --tokens"),
        ("--tokens", 100_000, "the length of the longest history"),
        ("--stall", 180, "the seconds without progress after which a request or a start has stalled"),
        ("--samples", 2, "answers to compare, for each model and circumstance"),
        ("--seed", 1, "of the sessions and the hang-ups"),
    ):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--cold-disk", action="store_true", help="drop the models' pages before each load")
    parser.add_argument(
        "--memory-gib", type=int, metavar="N", help="cap the RAM and page cache by a cgroup; needs root"
    )
    parser.add_argument("--half-link", action="store_true", help="halve the PCIe link; needs CuPy")
    parser.add_argument("--log", type=Path, default=Path("soak.log"), help="the server's log (default: soak.log)")
    words = [*sys.argv[1:], "--"]
    args = parser.parse_args(words[: words.index("--")])
    args.options = words[words.index("--") + 1 : -1]
    if len(args.models) > 2:
        parser.error("give one model or two")
    return args


def main() -> None:
    args, record = arguments(), Record()
    args.log.write_text("")
    # A run that is cut short still stops its server, and prints what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with imitated_pc(args) as server:
            Soak(server, record).run()
    except (Exception, KeyboardInterrupt) as error:
        record.fail(error)
    for line in args.log.read_text(errors="replace").splitlines():
        if line.startswith("error:"):
            record.fail(Failure(f"the log says {line}"))
        elif line.startswith("warning:"):
            record.count("warnings in the log")
        elif line.startswith("unloaded") and "to make room" in line:
            record.count("swaps")
    sys.exit(0 if print_table(record) else 1)


if __name__ == "__main__":
    main()
