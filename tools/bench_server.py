#!/usr/bin/env python3
"""Measures what the server adds to the engine, and prints a line of JSON for each figure.

    bench_server.py VARVE MODEL [OPTION]... [ENGINE OPTION]...

The figures: seconds to the first token of a 200-token follow-up to a long conversation, directly and after
another conversation; the decode rate that a streaming client sees, beside the engine's own for the same
request; what a monitor costs that rate; and resident memory (Linux) over many small requests.
"""

import argparse
import contextlib
import json
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import resident_mib, send, serve

Json = dict[str, Any]
WORDS = ["time", "year", "way", "day", "man", "thing", "life", "world", "hand", "part", "place", "water"]


@dataclass(frozen=True)
class Client:
    port: int

    def text(self, tokens: int) -> str:
        """Random words that come to this many tokens."""
        with send(self.port, "/tokenize", {"content": " ".join(random.choices(WORDS, k=tokens))}) as response:
            ids = json.load(response)["tokens"][:tokens]
        with send(self.port, "/detokenize", {"tokens": ids}) as response:
            return str(json.load(response)["content"])

    def chat(self, turns: list[str], tokens: int) -> Json:
        """The last chunk's timings, with the seconds that the client waited and the reply's text."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        started, first, text = time.perf_counter(), None, ""
        with send(self.port, "/v1/chat/completions", body | {"stream": True, "reasoning_effort": "none"}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    text += chunk["choices"][0]["delta"].get("content", "")
                    if first is None and (text or "timings" in chunk):
                        first = time.perf_counter() - started
        return {**chunk["timings"], "first_s": first, "total_s": time.perf_counter() - started, "text": text}


def follow_ups(client: Client, history: int) -> Json:
    turns, figures = [client.text(history)], {}
    for name in ("cold", "follow_up", "second_follow_up", "after_another"):
        if name == "after_another":
            client.chat([client.text(history)], 16)
        reply = client.chat(turns, 16)
        figures[name] = {key: reply[key] for key in ("first_s", "cache_n", "prompt_n")}
        turns += [reply["text"], client.text(200)]
    return figures


def decode_rates(client: Client, tokens: int) -> Json:
    reply = client.chat([client.text(512)], tokens)
    seen = (reply["predicted_n"] - 1) / (reply["total_s"] - reply["first_s"])
    return {"client_tok_s": seen, "engine_tok_s": reply["predicted_per_second"]}


@contextlib.contextmanager
def watching(client: Client) -> Iterator[None]:
    """Asks for a report once a second, as both monitors do."""
    is_over = threading.Event()

    def watch() -> None:
        while True:
            with send(client.port, "/monitor") as response:
                response.read()
            if is_over.wait(1):
                return

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            is_over.set()
        watcher.result()


def cost_of_watching(client: Client, tokens: int, pairs: int) -> Json:
    """The same answer with and without a monitor, in alternating order so that a drift cancels."""
    prompt = client.text(512)

    def rate(is_watched: bool) -> float:
        with watching(client) if is_watched else contextlib.nullcontext():
            return float(client.chat([prompt], tokens)["predicted_per_second"])

    # This warms the expert cache, and has the server load NVML.
    rate(True)
    runs = [{is_watched: rate(is_watched) for is_watched in (pair % 2 == 0, pair % 2 == 1)} for pair in range(pairs)]
    costs = [100 * (1 - run[True] / run[False]) for run in runs]
    with send(client.port, "/monitor") as response:
        report = json.load(response)
    return {
        "alone_tok_s": statistics.mean(run[False] for run in runs),
        "watched_tok_s": statistics.mean(run[True] for run in runs),
        "cost_percent": statistics.mean(costs),
        "standard_error_percent": statistics.stdev(costs) / pairs**0.5 if pairs > 1 else None,
        "bottleneck": report["bottleneck"]["sentence"],
        "cards": report["cards"],
    }


def memory_over_requests(client: Client, pid: int, requests: int) -> list[int]:
    """After each tenth of the requests."""
    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            list(pool.map(lambda index: client.chat([f"Count from {index % 10}"], 2), range(requests // 10)))
            sizes.append(resident_mib(pid))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model", type=Path)
    parser.add_argument("--history", type=int, default=32768, metavar="N", help="tokens in the conversation")
    parser.add_argument("--generate", type=int, default=256, metavar="N", help="tokens for the decode rate")
    parser.add_argument("--requests", type=int, default=2000, metavar="N", help="requests for the memory")
    parser.add_argument("--pairs", type=int, default=6, metavar="N", help="answers with and without a monitor")
    parser.add_argument("--only", choices=["first_token", "decode", "watching", "resident_mib"], help="one figure")
    args, options = parser.parse_known_args()
    random.seed(1)
    with serve(args.varve, args.model, ["--max-context", str(args.history + 2048), *options]) as server:
        client = Client(server.port)
        measures: dict[str, Callable[[], object]] = {
            "first_token": lambda: follow_ups(client, args.history),
            "decode": lambda: decode_rates(client, args.generate),
            "watching": lambda: cost_of_watching(client, args.generate, args.pairs),
            "resident_mib": lambda: memory_over_requests(client, server.process.pid, args.requests),
        }
        for name in [args.only] if args.only else measures:
            print(json.dumps({name: measures[name]()}), flush=True)


if __name__ == "__main__":
    main()
