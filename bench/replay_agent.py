#!/usr/bin/env python3
"""Replays a coding agent's session against a running server, and prints its figures as JSON.

The main conversation has 40 turns. It grows to 100K tokens, gets three short follow-ups, and is then compacted.
Sub-agents and side requests come in between. The history is seeded and never holds the model's own output, so every
model and every build gets the same requests, one at a time.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import string
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from http.client import HTTPResponse
from typing import Any

Json = dict[str, Any]

GROWING_TURNS = 32
FOLLOW_UPS = 3
TURNS_AFTER_COMPACTION = 4
SUB_AGENT_TURNS = 3
FOLLOW_UP_TOKENS = 200
# Other lengths are shares of the longest history, so that `--tokens` scales the whole session.
MAIN_INSTRUCTIONS = 0.12
SUB_AGENT_INSTRUCTIONS = 0.05
SIDE_INSTRUCTIONS = 0.02
SUB_AGENT_TURN = 0.015
SUMMARY = 0.03
SHORT_MESSAGE = 0.001

TOOLS = [
    {
        "name": name,
        "description": f"The agent's tool {name}.",
        "input_schema": {"type": "object", "properties": {"argument": {"type": "string"}}},
    }
    for name in ("delegate", "read", "edit", "search", "shell")
]


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    # Named in every body. Without it the server takes its first model.
    model: str | None = None
    # The longest silence on a connection, in seconds.
    timeout: float | None = None

    def open(self, path: str, body: Json | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body | {"model": self.model}).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {self.key}"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        response: HTTPResponse = opener.open(request, timeout=self.timeout)
        return response

    def ask(self, path: str, body: Json | None = None) -> Json:
        with self.open(path, body) as response:
            answer: Json = json.load(response)
        return answer


@dataclass(frozen=True)
class Prompt:
    """One request in the Messages API."""

    kind: str
    system: str
    messages: tuple[Json, ...]

    def extended(self, kind: str, *messages: Json) -> "Prompt":
        return Prompt(kind, self.system, self.messages + messages)

    def body(self) -> Json:
        messages = self.messages or [{"role": "user", "content": ""}]
        tools = {"side": [], "sub_agent": TOOLS[1:]}.get(self.kind, TOOLS)
        return {"system": self.system, "tools": tools, "messages": messages}

    def shared_messages(self, other: "Prompt") -> int:
        pairs = zip(self.messages, other.messages, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class Session:
    """Makes the requests from made-up words, whose length in tokens the server's own tokenizer measures."""

    def __init__(self, server: Server, seed: int, tokens: int) -> None:
        self.server, self.random, self.tokens = server, random.Random(seed), tokens
        self.call_ids = (f"call_{number}" for number in itertools.count())

    def text(self, tokens: float) -> str:
        count = max(round(tokens), 1)
        words = ("".join(self.random.choices(string.ascii_lowercase, k=3)) for _ in range(count))
        ids = self.server.ask("/tokenize", {"content": " ".join(words)})["tokens"][:count]
        return str(self.server.ask("/detokenize", {"tokens": ids})["content"])

    def part(self, share: float) -> str:
        return self.text(share * self.tokens)

    def user(self, share: float) -> Json:
        return {"role": "user", "content": self.part(share)}

    def tool_turn(self, tokens: float) -> list[Json]:
        """A call and its result, with this many tokens of text."""
        call_id, name = next(self.call_ids), self.random.choice(TOOLS[1:])["name"]
        call = {"type": "tool_use", "id": call_id, "name": name, "input": {"argument": self.text(tokens * 0.02)}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": self.text(tokens * 0.93)}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": self.text(tokens * 0.05)}, call]},
            {"role": "user", "content": [result]},
        ]

    def sub_agent(self, instructions: str) -> Iterator[Prompt]:
        prompt = Prompt("sub_agent", instructions, (self.user(3 * SHORT_MESSAGE),))
        yield prompt
        for _ in range(SUB_AGENT_TURNS):
            prompt = prompt.extended("sub_agent", *self.tool_turn(SUB_AGENT_TURN * self.tokens))
            yield prompt

    def prompts(self) -> Iterator[Prompt]:
        sub_agent_instructions, side_instructions = self.part(SUB_AGENT_INSTRUCTIONS), self.part(SIDE_INSTRUCTIONS)
        main = Prompt("main", self.part(MAIN_INSTRUCTIONS), (self.user(SHORT_MESSAGE),))
        # The session's title.
        yield Prompt("side", self.part(2 * SHORT_MESSAGE), main.messages)
        yield main
        # A few results are whole files, and most are short.
        weights = [self.random.lognormvariate(0, 1) for _ in range(GROWING_TURNS - 1)]
        for turn, weight in enumerate(weights):
            room = self.tokens - count_tokens(self.server, main)
            main = main.extended("main", *self.tool_turn(room * weight / sum(weights[turn:])))
            yield main
            if turn % 4 == 1:
                # A check of whether a command is safe.
                yield Prompt("side", side_instructions, (self.user(SHORT_MESSAGE),))
            if turn % 12 == 10:
                yield from self.sub_agent(sub_agent_instructions)
        for _ in range(FOLLOW_UPS):
            answer = {"role": "assistant", "content": self.text(FOLLOW_UP_TOKENS * 0.2)}
            main = main.extended("follow_up", answer, {"role": "user", "content": self.text(FOLLOW_UP_TOKENS * 0.8)})
            yield main
        done = {"role": "assistant", "content": self.part(SHORT_MESSAGE)}
        yield main.extended("compaction", done, self.user(3 * SHORT_MESSAGE))
        main = Prompt("main", main.system, (self.user(SUMMARY),))
        for _ in range(TURNS_AFTER_COMPACTION):
            yield main
            main = main.extended("main", *self.tool_turn(SUB_AGENT_TURN * self.tokens))


@dataclass(frozen=True)
class Measurement:
    kind: str
    prompt_tokens: int
    reused_tokens: int
    first_token_s: float
    # What a perfect cache would have reused.
    reusable_tokens: int = 0


def count_tokens(server: Server, prompt: Prompt) -> int:
    return int(server.ask("/v1/messages/count_tokens", prompt.body())["input_tokens"])


def reusable_tokens(server: Server, prompt: Prompt, earlier: list[Prompt]) -> int:
    """The most whole messages that `prompt` shares with an earlier one, in tokens. The count includes the few tokens
    that open an answer after them, so it errs against the server."""
    shared = [prompt.shared_messages(other) for other in earlier if other.system == prompt.system]
    return count_tokens(server, replace(prompt, messages=prompt.messages[: max(shared)])) if shared else 0


def events(response: HTTPResponse) -> Iterator[Json]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


def measure(server: Server, prompt: Prompt, answer_tokens: int) -> Measurement:
    body = prompt.body() | {"max_tokens": answer_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    started, first_token_s, usage = time.perf_counter(), None, None
    with server.open("/v1/messages", body) as response:
        for event in events(response):
            if event["type"] == "error":
                raise SystemExit(event["error"]["message"])
            if first_token_s is None and event["type"] in ("content_block_delta", "message_delta"):
                first_token_s = time.perf_counter() - started
            usage = event.get("usage", usage)
    if usage is None or first_token_s is None:
        raise SystemExit("a stream ended early")
    reused = usage["cache_read_input_tokens"]
    return Measurement(prompt.kind, usage["input_tokens"] + reused, reused, first_token_s)


def summary(measurements: list[Measurement], wall_s: float) -> Json:
    prompt_tokens = sum(each.prompt_tokens for each in measurements)
    reused = sum(each.reused_tokens for each in measurements)
    reusable = sum(each.reusable_tokens for each in measurements)
    waits = [each.first_token_s for each in measurements]
    follow_ups = [each for each in measurements if each.kind == "follow_up"]
    return {
        "requests": len(measurements),
        "prompt_tokens": prompt_tokens,
        "reused_percent": round(100 * reused / prompt_tokens, 2),
        "reusable_percent": round(100 * reusable / prompt_tokens, 2),
        "reused_of_reusable_percent": round(100 * reused / reusable, 2),
        "median_first_token_s": round(statistics.median(waits), 3),
        "longest_first_token_s": round(max(waits), 3),
        "follow_up_prompt_tokens": [each.prompt_tokens for each in follow_ups],
        "follow_up_first_token_s": [round(each.first_token_s, 3) for each in follow_ups],
        "wall_s": round(wall_s, 1),
    }


def replay(server: Server, args: argparse.Namespace) -> None:
    prompts = list(Session(server, args.seed, args.tokens).prompts())
    needed = max(count_tokens(server, prompt) for prompt in prompts) + args.answer_tokens
    context = server.ask("/health")["max_context"]
    if context < needed:
        raise SystemExit(f"the session needs a context of {needed} tokens, and the server has {context}")
    started = time.perf_counter()
    measurements = [measure(server, prompt, args.answer_tokens) for prompt in prompts]
    wall_s = time.perf_counter() - started
    if measurements[0].reused_tokens > measurements[0].prompt_tokens / 2:
        raise SystemExit("the server has seen this session before; start it anew, or give another --seed")
    measurements = [
        # A server may also reuse a part of a message.
        replace(each, reusable_tokens=max(each.reused_tokens, reusable_tokens(server, prompts[index], prompts[:index])))
        for index, each in enumerate(measurements)
    ]
    if args.verbose:
        print(*(json.dumps(asdict(each)) for each in measurements), sep="\n", file=sys.stderr)
    print(json.dumps(summary(measurements, wall_s)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server, such as http://127.0.0.1:8080; VARVE_API_KEY gives its key")
    parser.add_argument("--tokens", type=int, default=100_000, metavar="N", help="the length of the longest history")
    parser.add_argument("--answer-tokens", type=int, default=16, metavar="N", help="generated for each request")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="also write each request's figures to stderr")
    args = parser.parse_args()
    try:
        replay(Server(args.url.rstrip("/"), os.environ.get("VARVE_API_KEY", "none")), args)
    except urllib.error.HTTPError as error:
        raise SystemExit(f"status {error.code}: {error.read().decode()}") from None
    except urllib.error.URLError as error:
        raise SystemExit(f"no server answers at {args.url}: {error.reason}") from None


if __name__ == "__main__":
    main()
