"""Starts `varve serve` on a free loopback port for the checks that drive it."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Random weights, with a template that thinks and writes calls as Qwen's does.
TEST_MODEL = ROOT / "tests/data/oracle/cases/k-quants/model.gguf"
KEY = "test-key"


@dataclass(frozen=True)
class Listener:
    process: subprocess.Popen[bytes]
    port: int


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


@contextlib.contextmanager
def listening(command: list[str], port: int) -> Iterator[Listener]:
    """Runs a command for the length of the block, which starts when /health on its port says so."""
    with subprocess.Popen(command) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} exited with status {process.returncode}")
                time.sleep(0.1)
            yield Listener(process, port)
        finally:
            process.terminate()


def serve(binary: str, model: Path, options: list[str]) -> contextlib.AbstractContextManager[Listener]:
    port = free_port()
    return listening([binary, "serve", str(model), "--port", str(port), "--api-key", KEY, *options], port)


def serve_test_model(binary: str) -> contextlib.AbstractContextManager[Listener]:
    return serve(binary, TEST_MODEL, ["--gpu", "none", "--threads", "1", "--max-context", "4096"])


@contextlib.contextmanager
def send(
    port: int, path: str, body: Mapping[str, object] | None = None, timeout: float | None = None
) -> Iterator[http.client.HTTPResponse]:
    """A POST, or a GET if there is no body. Any status but 200 ends the script."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, text, {"Authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path}: status {response.status}: {response.read().decode()}")
        yield response


def resident_mib(pid: int) -> int:
    """A process's RAM, without mapped files."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:"))) // 1024


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise SystemExit(f"FAIL {what}: got {got!r}, wanted {wanted!r}")
    print(f"ok   {what}")
