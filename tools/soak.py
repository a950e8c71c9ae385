#!/usr/bin/env python3
"""Serves clients that arrive, hang up and resend long histories, then asks for some of their answers again, alone.

    soak.py VARVE MODEL [--seconds N] [--clients N] [--history N] [--images] [ENGINE OPTION]...

It fails on an error, a stall or an answer that differs, and prints the memory in use over time (Linux).
"""

import argparse
import base64
import json
import random
import shutil
import struct
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from serving import Listener, expect, resident_mib, send, serve

Json = dict[str, Any]
STALL_SECONDS = 120
IMAGE_SIDE = 256


def post(port: int, path: str, body: Json, max_lines: int | None = None) -> list[bytes]:
    """The reply's lines. With `max_lines` the client hangs up after so many."""
    with send(port, path, body, STALL_SECONDS) as response:
        return response.readlines() if max_lines is None else [response.readline() for _ in range(max_lines)]


def answer(port: int, body: Json) -> str:
    chunks = [json.loads(line[6:]) for line in post(port, "/v1/chat/completions", body) if line.startswith(b"data: {")]
    if "timings" not in chunks[-1]:
        raise SystemExit(f"an answer ended with {chunks[-1]}")
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def random_image(rng: random.Random) -> Json:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + rng.randbytes(3 * IMAGE_SIDE) for _ in range(IMAGE_SIDE))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", IMAGE_SIDE, IMAGE_SIDE, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}


def converse(port: int, seed: int, args: argparse.Namespace) -> list[tuple[Json, str]]:
    """One client's requests and answers. Its histories hold no text of the model's, whose reuse may round otherwise."""
    rng, deadline = random.Random(seed), time.monotonic() + args.seconds

    def message(role: str, tokens: int) -> Json:
        text = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=4 * tokens))
        ids = json.loads(post(port, "/tokenize", {"content": text})[0])["tokens"][:tokens]
        parts = [{"type": "text", "text": json.loads(post(port, "/detokenize", {"tokens": ids})[0])["content"]}]
        if args.images and role == "user" and rng.random() < 0.3:
            parts.append(random_image(rng))
        return {"role": role, "content": parts}

    answers: list[tuple[Json, str]] = []
    while time.monotonic() < deadline:
        time.sleep(rng.random())
        messages = [message("user", rng.randrange(args.history // 4, args.history))]
        for _ in range(rng.randrange(2, 7)):
            body = {"messages": messages, "max_tokens": rng.randrange(8, 48), "seed": rng.randrange(1000)}
            body |= {"temperature": 1, "stream": True, "ignore_eos": True, "reasoning_effort": "none"}
            if rng.random() < 0.25:
                post(port, "/v1/chat/completions", body, rng.randrange(8))
            else:
                answers.append((body, answer(port, body)))
            if time.monotonic() > deadline:
                break
            kept = messages if rng.random() < 0.8 else messages[: 1 + len(messages) // 4 * 2]
            messages = [*kept, message("assistant", 20), message("user", 50)]
    return answers


def vram_mib(pid: int) -> str:
    """What a process holds on each GPU."""
    if not shutil.which("nvidia-smi"):
        return "n/a"
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return "+".join(row[-1] for row in rows if row[0] == str(pid)) or "n/a"


def memory(server: Listener) -> str:
    """The prefix cache is named apart, because it fills up to its budget."""
    with send(server.port, "/metrics") as response:
        gauges = dict(line.rsplit(maxsplit=1) for line in response.read().decode().splitlines() if line)
    pid, cached = server.process.pid, int(float(gauges["varve_cache_ram_bytes"])) >> 20
    return f"RAM {resident_mib(pid)} MiB, {cached} of them conversations; VRAM {vram_mib(pid)} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=300, metavar="N")
    parser.add_argument("--clients", type=int, default=8, metavar="N")
    parser.add_argument("--history", type=int, default=16384, metavar="N", help="the most tokens in a first message")
    parser.add_argument("--images", action="store_true", help="the model needs a vision encoder for this")
    args, options = parser.parse_known_args()
    context = ["--max-context", str(args.history + 2048)]
    with serve(args.varve, args.model, [*context, *options]) as server, ThreadPoolExecutor(args.clients) as pool:
        clients = [pool.submit(converse, server.port, seed, args) for seed in range(args.clients)]
        while wait(clients, args.seconds / 10).not_done:
            print(memory(server), flush=True)
        answers = [client.result() for client in clients]
        print(f"{sum(map(len, answers))} answers")
        for index, (body, text) in enumerate(own[-1] for own in answers if own):
            expect(f"client {index}'s last answer, alone", answer(server.port, body | {"cache_prompt": False}), text)


if __name__ == "__main__":
    main()
