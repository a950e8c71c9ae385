#!/usr/bin/env python3
"""Measures what the server adds to the engine, and prints it as JSON.

    bench_server.py VARVE MODEL [--history N] [--generate N] [--requests N] [ENGINE OPTION]...

The figures: seconds to the first token of a 200-token follow-up to a long conversation, directly and after
another conversation; the decode rate that a streaming client sees, beside the engine's own for the same
request; and resident memory (Linux) over many small requests.
"""

import argparse
import contextlib
import http.client
import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import KEY, serve

Json = dict[str, Any]
WORDS = ["time", "year", "way", "day", "man", "thing", "life", "world", "hand", "part", "place", "water"]


@dataclass(frozen=True)
class Client:
    port: int

    @contextlib.contextmanager
    def post(self, path: str, body: Json) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {KEY}"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"{path}: status {response.status}: {response.read().decode()}")
            yield response

    def text(self, tokens: int) -> str:
        """Random words that come to this many tokens."""
        with self.post("/tokenize", {"content": " ".join(random.choices(WORDS, k=tokens))}) as response:
            ids = json.load(response)["tokens"][:tokens]
        with self.post("/detokenize", {"tokens": ids}) as response:
            return str(json.load(response)["content"])

    def chat(self, turns: list[str], tokens: int) -> Json:
        """The last chunk's timings, with the seconds that the client waited and the reply's text."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        started, first, text = time.perf_counter(), None, ""
        with self.post("/v1/chat/completions", body | {"stream": True, "reasoning_effort": "none"}) as response:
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


def resident_mib(client: Client, pid: int, requests: int) -> list[int]:
    """After each tenth of the requests. Mapped files are left out."""
    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            list(pool.map(lambda index: client.chat([f"Count from {index % 10}"], 2), range(requests // 10)))
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            kib = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))
            sizes.append(kib // 1024)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model", type=Path)
    parser.add_argument("--history", type=int, default=32768, metavar="N", help="tokens in the conversation")
    parser.add_argument("--generate", type=int, default=256, metavar="N", help="tokens for the decode rate")
    parser.add_argument("--requests", type=int, default=2000, metavar="N", help="requests for the memory")
    args, options = parser.parse_known_args()
    random.seed(1)
    with serve(args.varve, args.model, ["--max-context", str(args.history + 2048), *options]) as server:
        client = Client(server.port)
        figures = {
            "first_token": follow_ups(client, args.history),
            "decode": decode_rates(client, args.generate),
            "resident_mib": resident_mib(client, server.process.pid, args.requests),
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
