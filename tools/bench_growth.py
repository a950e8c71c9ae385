#!/usr/bin/env python3
"""Measures how a server's CPU time and memory grow when one size of its work grows tenfold.

Each size gets a fresh server on a small test model, whose own arithmetic hides little. Linux only.
"""

import argparse
import json
import random
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import TEST_MODEL, send, serve

Json = dict[str, Any]
# Prepares a server on a port for a size, and gives the work to measure.
Job = Callable[[int, int], Callable[[], object]]

OPTIONS = ["--gpu", "none", "--threads", "1", "--max-context", "262144", "--batch", "4", "--queue", "10000"]
# Claims to list tools, so that their number decides the grammar's size and not the prompt's.
TERSE_TEMPLATE = """{{ tools[0].function.name if tools }}<tool_call>
{% for m in messages %}{{ m.content }}
{% for c in m.tool_calls %}<function={{ c.function.name }}>{% endfor %}{% endfor %}"""
COUNT, CHAT, TEXT = "/v1/messages/count_tokens", "/v1/chat/completions", "/v1/completions"


def post(port: int, path: str, body: Json) -> bytes:
    with send(port, path, body) as response:
        return response.read()


def prose(letters: int) -> str:
    return "".join(random.choices(string.ascii_lowercase + "    .\n", k=letters))


def tokens(count: int) -> list[int]:
    return random.choices(range(256), k=count)


def schema(properties: int) -> Json:
    """As generators write it, with a definition for each property. No two definitions are the same."""
    names = [f"field{index}" for index in range(properties)]
    parts = {
        name: {"type": "object", "properties": {f"count{random.getrandbits(32)}": {"type": "integer"}}}
        for name in names
    }
    references = {name: {"$ref": f"#/$defs/{name}", "description": prose(60)} for name in names}
    return {"type": "object", "properties": references, "$defs": parts}


def text(port: int, size: int) -> Callable[[], object]:
    body = {"messages": [{"role": "user", "content": prose(size)}]}
    return lambda: post(port, COUNT, body)


def messages(port: int, size: int) -> Callable[[], object]:
    turns = [{"role": "user", "content": [{"type": "text", "text": "Go."}]}]
    for index in range(size // 2):
        call = {"type": "tool_use", "id": str(index), "name": "read", "input": {"path": prose(20)}}
        result = {"type": "tool_result", "tool_use_id": str(index), "content": prose(100)}
        turns += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return lambda: post(port, COUNT, {"messages": turns})


def listed_tools(port: int, size: int) -> Callable[[], object]:
    tools = [{"name": f"tool{index}", "input_schema": schema(4)} for index in range(size)]
    return lambda: post(port, COUNT, {"messages": [{"role": "user", "content": "Go."}], "tools": tools})


def forced_call(port: int, count: int, properties: int) -> Callable[[], object]:
    tools = [{"name": f"tool{index}", "parameters": schema(properties), "strict": True} for index in range(count)]
    body = {"messages": [{"role": "user", "content": "Go."}], "tool_choice": "required", "max_tokens": 16}
    post(port, CHAT, body | {"tools": [{"name": "first"}]})
    return lambda: post(port, CHAT, body | {"tools": tools})


def prompt(port: int, size: int) -> Callable[[], object]:
    return lambda: post(port, TEXT, {"prompt": tokens(size), "max_tokens": 1})


def follow_ups(port: int, size: int) -> Callable[[], object]:
    history = tokens(size)

    def turns(count: int) -> None:
        for _ in range(count):
            history.extend(tokens(16))
            post(port, TEXT, {"prompt": history, "max_tokens": 4})
            # The cache's work for idle moments counts too.
            time.sleep(0.3)

    turns(1)
    time.sleep(3)
    return lambda: turns(10)


def answer(port: int, size: int) -> Callable[[], object]:
    tool = {"name": "write", "parameters": {"properties": {"text": {"type": "string"}}, "required": ["text"]}}
    body = {"messages": [{"role": "user", "content": "Go."}], "tools": [tool], "tool_choice": "required"}
    body |= {"max_tokens": size, "stream": True, "stop": ["never seen"], "seed": 1, "reasoning_effort": "none"}

    def stream() -> None:
        last = json.loads(post(port, CHAT, body).split(b"data: ")[-2])
        if last["timings"]["predicted_n"] != size:
            raise SystemExit("the answer ended early")

    return stream


def clients(port: int, size: int) -> Callable[[], object]:
    def crowd() -> None:
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(lambda _: post(port, TEXT, {"prompt": tokens(8), "max_tokens": 8}), range(size)))

    return crowd


@dataclass(frozen=True)
class Case:
    what: str
    sizes: tuple[int, int]
    job: Job
    is_terse: bool = False


CASES = {
    "text": Case("Bytes of text, counted", (100_000, 1_000_000), text),
    "messages": Case("Messages with calls, counted", (400, 4000), messages),
    "tools": Case("Tools, counted", (100, 1000), listed_tools),
    "grammar": Case("Strict tools in a grammar", (30, 300), lambda port, n: forced_call(port, n, 4), True),
    "properties": Case("Properties of a strict tool", (20, 200), lambda port, n: forced_call(port, 1, n), True),
    "prompt": Case("Prompt tokens, read", (5000, 50_000), prompt),
    "follow-ups": Case("Cached tokens, with ten follow-ups", (5000, 50_000), follow_ups),
    "answer": Case("Tokens of a streamed call", (1000, 10_000), answer),
    "clients": Case("Clients at once", (200, 2000), clients),
}


def peak_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024


def measure(binary: str, options: list[str], job: Job, size: int) -> tuple[float, float]:
    """The server's CPU seconds, and the MiB by which its peak memory rises."""
    random.seed(1)
    with serve(binary, TEST_MODEL, OPTIONS + options) as server:
        work, pid = job(server.port, size), server.process.pid
        clock = ~pid << 3 | 2  # what clock_getcpuclockid gives
        seconds, mib = time.clock_gettime(clock), peak_mib(pid)
        work()
        return time.clock_gettime(clock) - seconds, peak_mib(pid) - mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("varve")
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--chat-template", metavar="FILE", help="in place of the test model's")
    args = parser.parse_args()
    print("| What grows | Sizes | CPU, ms | Factor | Further RAM, MiB |\n|---|--:|--:|--:|--:|")
    with tempfile.NamedTemporaryFile("w") as terse:
        terse.write(TERSE_TEMPLATE)
        terse.flush()
        for case in (CASES[name] for name in args.only):
            template = terse.name if case.is_terse else args.chat_template
            options = ["--chat-template", template] if template else []
            (small, small_mib), (large, large_mib) = (measure(args.varve, options, case.job, n) for n in case.sizes)
            sizes, times = " and ".join(f"{n:,}" for n in case.sizes), f"{1e3 * small:,.0f} and {1e3 * large:,.0f}"
            print(f"| {case.what} | {sizes} | {times} | {large / small:.1f} | {small_mib:.0f} and {large_mib:.0f} |")


if __name__ == "__main__":
    main()
