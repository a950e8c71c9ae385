"""The server of a soak test, on a PC that may have a cold disk, little RAM and half of its PCIe link."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from serving import KEY, ROOT, free_port

sys.path.append(str(ROOT / "bench"))
from gaming_pc import drop_pages, memory_cap
from replay_agent import Server

# Beyond the longest history: a compaction's request, a last image and an answer.
CONTEXT_MARGIN = 8192
FOLDER_MIB = 12288


class Failure(Exception):
    """The server has done something wrong."""


class Stall(Failure):
    """The server has let a client wait too long."""


class ServerProcess:
    """A `varve serve` that can be killed, and started again with the same port, home and conversations."""

    def __init__(self, args: argparse.Namespace, home: Path, prefix: list[str]) -> None:
        self.args, self.home, port = args, home, free_port()
        own = {
            "--port": port,
            "--api-key": KEY,
            "--max-context": args.tokens + CONTEXT_MARGIN,
            "--conversation-dir": home / "conversations",
            "--conversation-dir-mib": FOLDER_MIB,
        }
        given = {option.split("=")[0] for option in args.options}
        defaults = [f"{flag}={value}" for flag, value in own.items() if flag not in given]
        self.command = [*prefix, args.varve, "serve", *map(str, args.models), *defaults, *args.options]
        self.url = f"http://127.0.0.1:{port}"
        self.process: subprocess.Popen[bytes] | None = None
        # Tells one process from the next.
        self.kills = 0

    def api(self, model: str | None = None) -> Server:
        return Server(self.url, KEY, model, self.args.stall)

    @property
    def pid(self) -> int:
        if self.process is None or self.process.poll() is not None:
            raise Failure(f"the server has exited with status {self.process and self.process.returncode}")
        return self.process.pid

    def start(self) -> None:
        self.chill_disk()
        with self.args.log.open("ab") as log:
            # In a home of its own the server measures the link anew, and learns no ranking from random text for good.
            environment = os.environ | {"VARVE_HOME": str(self.home)}
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stderr=log, env=environment)
        deadline = time.monotonic() + self.args.stall
        while self.pid and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.api().ask("/health")
                return
            time.sleep(0.2)
        raise Stall(f"the server was not ready after {self.args.stall:.0f} s")

    def kill(self) -> None:
        self.kills += 1
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self) -> None:
        assert self.pid and self.process
        self.process.terminate()
        try:
            if status := self.process.wait(self.args.stall):
                raise Failure(f"after SIGTERM the server exited with status {status}")
        except subprocess.TimeoutExpired:
            raise Stall(f"the server still ran {self.args.stall:.0f} s after SIGTERM") from None

    def chill_disk(self) -> None:
        if self.args.cold_disk:
            for model in self.args.models:
                for path in (model if model.is_dir() else model.parent).glob("*.gguf"):
                    drop_pages(path)

    def prefix_cache_mib(self) -> int:
        with self.api().open("/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(int(float(line.split()[1])) for line in lines if line.startswith("varve_cache_ram_bytes ")) >> 20


@contextlib.contextmanager
def half_link() -> Iterator[None]:
    """half_link.py works for as long as its command runs. `cat` shows that it has begun, and ends with this script."""
    command = [sys.executable, str(ROOT / "bench/half_link.py"), "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        process.stdin.write(b"\n")
        if not process.stdout.readline():
            raise Failure("half_link.py did not start")
        yield
        if process.poll() is not None:
            raise Failure("half_link.py has ended early")


@contextlib.contextmanager
def imitated_pc(args: argparse.Namespace) -> Iterator[ServerProcess]:
    """Yields a server that has not been started yet."""
    with (
        tempfile.TemporaryDirectory(prefix="varve-soak-") as home,
        half_link() if args.half_link else contextlib.nullcontext(),
        memory_cap(args.memory_gib) as prefix,
    ):
        server = ServerProcess(args, Path(home), prefix)
        try:
            yield server
        finally:
            server.kill()
