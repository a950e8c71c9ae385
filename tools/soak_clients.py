"""The clients of a soak test: coding agents that show images, hang up and return."""

import base64
import contextlib
import http.client
import itertools
import random
import struct
import sys
import threading
import time
import urllib.error
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from serving import ROOT
from soak_report import Answer, Record
from soak_server import Failure, ServerProcess, Stall

sys.path.append(str(ROOT / "bench"))
from replay_agent import Json, Prompt, Server, Session, events

IMAGE_SIDE = 384
# The shares of tool results with an image, of requests that are given up, and of those that are then sent again.
IMAGE_SHARE, HANG_UP_SHARE, RETURN_SHARE = 0.1, 0.2, 0.7
MOST_ANSWER_TOKENS = 96


def random_png(rng: random.Random) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + rng.randbytes(3 * IMAGE_SIDE) for _ in range(IMAGE_SIDE))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", IMAGE_SIDE, IMAGE_SIDE, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


class SessionWithImages(Session):
    """The first tool result has an image, and so have some later ones."""

    has_image = False

    def tool_turn(self, tokens: float) -> list[Json]:
        turn = super().tool_turn(tokens)
        if not self.has_image or self.random.random() < IMAGE_SHARE:
            self.has_image, result = True, turn[1]["content"][0]
            source = {"type": "base64", "data": base64.b64encode(random_png(self.random)).decode()}
            result["content"] = [{"type": "text", "text": result["content"]}, {"type": "image", "source": source}]
        return turn


def has_image(prompt: Prompt) -> bool:
    blocks = (message["content"][0] for message in prompt.messages if isinstance(message["content"], list))
    return any(isinstance(block.get("content"), list) for block in blocks)


def reads_images(api: Server, index: int) -> bool:
    """`--mmproj` is an option of the first model, which is also the one that /health describes."""
    return index == 0 and bool(api.ask("/health")["images"])


@contextlib.contextmanager
def as_failures() -> Iterator[None]:
    """Sorts what a request may raise into refusals, stalls, and connections that broke."""
    try:
        yield
    except urllib.error.HTTPError as error:
        raise Failure(f"status {error.code}: {error.read().decode()}") from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        if isinstance(getattr(error, "reason", error), TimeoutError):
            raise Stall("a connection fell silent") from None
        raise Disconnection(f"a connection broke: {error!r}") from None


class Disconnection(Failure):
    """The only failure that a `kill -9` excuses."""


def generate(api: Server, body: Json, max_events: int | None = None) -> Answer | None:
    """With `max_events` the client hangs up after so many, and has no answer."""
    assert api.model and api.timeout
    last_progress, longest_wait, text = time.monotonic(), 0.0, ""
    with as_failures(), api.open("/v1/messages", body | {"ignore_eos": True, "stream": True}) as response:
        for event in itertools.islice(events(response), max_events):
            # Keep-alives hold the connection open, but are no progress.
            wait = time.monotonic() - last_progress
            if wait > api.timeout:
                raise Stall(f"a request got nothing but keep-alives for {wait:.0f} s")
            if event["type"] != "ping":
                last_progress, longest_wait = time.monotonic(), max(longest_wait, wait)
            if event["type"] == "error":
                raise Failure(event["error"]["message"])
            if event["type"] == "content_block_delta":
                text += "".join(event["delta"].get(key, "") for key in ("text", "thinking", "partial_json"))
            if event["type"] == "message_delta":
                return Answer(api.model, body, text, event["timings"], longest_wait)
    if max_events is None:
        raise Disconnection("a stream ended early")
    return None


def answer(api: Server, body: Json) -> Answer:
    whole = generate(api, body)
    assert whole
    return whole


class Clients:
    """Each has a session with each model, and all use the model that `resume` has named last."""

    def __init__(self, server: ServerProcess, record: Record, models: list[str]) -> None:
        self.server, self.record, self.models = server, record, models
        self.changed = threading.Condition()
        # No request starts while this is None.
        self.model: str | None = None
        self.running = 0
        # Requests that have ended since `resume`, and that began after it.
        self.ended, self.resumes = 0, 0
        for index in range(server.args.clients):
            threading.Thread(target=self.run, args=[index], daemon=True).start()

    def resume(self, model: str) -> None:
        with self.changed:
            self.model, self.ended, self.resumes = model, 0, self.resumes + 1
            self.changed.notify_all()

    def pause(self) -> None:
        self.model = None

    def wait_until_idle(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.running == 0)

    @contextlib.contextmanager
    def turn(self) -> Iterator[str]:
        """Yields the model, once a request may start, and records how the block fails."""
        with self.changed:
            model = self.changed.wait_for(lambda: self.model)
            self.running += 1
            resumes, kills = self.resumes, self.server.kills
        assert model
        try:
            yield model
        except Exception as error:
            if isinstance(error, Disconnection) and self.server.kills > kills:
                self.record.count("requests cut by the kill")
            else:
                self.record.fail(error)
                time.sleep(1)
        finally:
            with self.changed:
                self.running -= 1
                self.ended += self.resumes == resumes
                self.changed.notify_all()

    def new_session(self, model: str, seed: int, tokens: int) -> deque[Prompt]:
        api = self.server.api(model)
        with as_failures():
            # A model that is not loaded would be opened anew for each of the many texts to tokenize.
            api.ask("/models/load", {})
            sees = reads_images(api, self.models.index(model))
            return deque((SessionWithImages if sees else Session)(api, seed, tokens).prompts())

    def hang_up(self, model: str, body: Json, rng: random.Random) -> None:
        """In the queue, in a load or in prefill if the wait is too long for this client, and otherwise in decode."""
        impatient = replace(self.server.api(model), timeout=0.02 * 100 ** rng.random())
        with contextlib.suppress(Stall):
            generate(impatient, body, max_events=rng.randrange(8))
        self.record.count("hang-ups")

    def run(self, index: int) -> None:
        rng = random.Random(self.server.args.seed * 1000 + index)
        sessions: dict[str, deque[Prompt]] = defaultdict(deque)
        last_model, last_kills, has_hung_up = self.models[0], 0, False
        while True:
            time.sleep(rng.random() / 2)
            with self.turn() as model:
                if not sessions[model]:
                    sessions[model] = self.new_session(
                        model, rng.getrandbits(32), self.server.args.tokens // (index + 1)
                    )
                prompt = sessions[model][0]
                sampling = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(1000)}
                body = prompt.body() | sampling | {"max_tokens": rng.randrange(8, MOST_ANSWER_TOKENS)}
                if rng.random() < HANG_UP_SHARE:
                    self.hang_up(model, body, rng)
                    has_hung_up = True
                    if rng.random() < RETURN_SHARE:
                        continue
                else:
                    circumstances = {
                        "after a hang-up": has_hung_up,
                        "after a swap": model != last_model,
                        "after the kill": self.server.kills > last_kills,
                        "with an image": has_image(prompt),
                        "in all": True,
                    }
                    got = answer(self.server.api(model), body)
                    self.record.add(got, [name for name, holds in circumstances.items() if holds])
                    last_model, last_kills, has_hung_up = model, self.server.kills, False
                sessions[model].popleft()
