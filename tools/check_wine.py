#!/usr/bin/env python3
"""Runs the Windows build under Wine, in a home whose path is long and has spaces and other scripts.

    pip install numpy openai anthropic
    check_wine.py VARVE.exe [--nvrtc FOLDER] [--only CHECK]

Wine is not Windows: this shows that the code for Windows runs and does what it means to, on Wine's idea of the system.
`--nvrtc` names a folder with NVIDIA's own DLLs, which `doctor` then compiles a kernel with in place of a mock.
"""

import argparse
import contextlib
import hashlib
import http.server
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from check_oracles import check_oracles
from serving import KEY, ROOT, TEST_MODEL, Listener, expect, free_port, is_healthy, listening, send

WINE = str(ROOT / "tools/wine/run")
PREFIX = ROOT / "target/wine"
INSTALLED_DRIVER = PREFIX / "drive_c/windows/system32/nvcuda.dll"
FOLDER_NAME = "Größe 模型"
# A wait beyond this is a hang.
PATIENCE_SECONDS = 120
SMALL_SERVER = ["--threads", "1", "--max-context", "32768", "--batch", "1"]


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAIL {what}: it never happens")
        time.sleep(0.05)


def count_processes_with(arguments: str) -> int:
    count = 0
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += arguments.encode() in file.read_bytes()
    return count


def compile_c(name: str, output: Path, *options: str) -> None:
    subprocess.check_call(["x86_64-w64-mingw32-gcc", *options, "-o", output, ROOT / "tools/wine" / name])


@dataclass(frozen=True)
class Pc:
    exe: str
    # Has a short path, for the helpers, which know no long ones.
    scratch: Path
    home: Path
    nvrtc: Path | None

    def varve(self, *words: str | Path) -> list[str]:
        return [WINE, self.exe, *(windows_path(word) if isinstance(word, Path) else word for word in words)]

    def with_short_home(self) -> "Pc":
        """Moves the home, for commands that resolve links in it. Wine 8 cannot do that in a long path."""
        home = self.home.rename(Path(tempfile.mkdtemp(dir=self.scratch), FOLDER_NAME))
        os.environ["VARVE_HOME"] = windows_path(home)
        return replace(self, home=home)

    def desktop(self, *words: str) -> list[str]:
        return [WINE, str(self.scratch / "desktop.exe"), *words]

    def serve(self, *options: str | Path) -> contextlib.AbstractContextManager[Listener]:
        port = free_port()
        address = ["--port", str(port), "--api-key", KEY]
        return listening(self.varve("serve", TEST_MODEL, *address, *SMALL_SERVER, *options), port)

    @contextlib.contextmanager
    def scanning(self, file: Path) -> Iterator[None]:
        command = self.desktop("hold", "\\\\?\\" + windows_path(file))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as scanner:
            expect("a scanner holds the file", scanner.stdout and scanner.stdout.readline().strip(), b"held")
            yield


def check_oracle(pc: Pc) -> None:
    check_oracles(pc.varve, pc.home)


def check_sdks(pc: Pc) -> None:
    launcher = pc.scratch / "varve"
    launcher.write_text('#!/bin/sh\nexec "$WINE_RUN" "$WINE_EXE" "$@"\n')
    launcher.chmod(0o755)
    environment = {**os.environ, "WINE_RUN": WINE, "WINE_EXE": pc.exe}
    subprocess.check_call([sys.executable, ROOT / "tools/check_sdks.py", launcher], env=environment)


def check_stops(pc: Pc) -> None:
    """Each way to stop saves the ranking and the conversation, which the next start reuses."""
    stops: dict[str, Callable[[Listener], object]] = {
        "Ctrl-C": lambda server: server.process.send_signal(signal.SIGINT),
        "closing the console": lambda _: subprocess.check_call(pc.desktop("close-console")),
        "logging off": lambda _: subprocess.check_call([WINE, "wineboot", "--end-session", "--shutdown"]),
    }
    options: list[str | Path] = ["--gpu", "none", "--conversation-dir", pc.home / "conversations"]

    def prompt(name: str) -> str:
        return f"{name}. {'Count the layers. ' * 30}\n"

    def complete(server: Listener, prompt: str, tokens: int) -> tuple[str, int]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
        with send(server.port, "/v1/completions", body) as response:
            reply = json.load(response)
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with pc.serve("--gpu", "none") as server:
        expected = {name: complete(server, prompt(name) + "Go on.", 8)[0] for name in stops}
    for name, stop in stops.items():
        shutil.rmtree(pc.home / "rankings", ignore_errors=True)
        with pc.serve(*options) as server:
            complete(server, prompt(name), 1)
            long = {"prompt": "Hi", "max_tokens": 20 if name == "Ctrl-C" else 30_000, "ignore_eos": True}
            with send(server.port, "/v1/completions", long | {"stream": True}) as stream:
                for _ in range(10):
                    stream.readline()
                stop(server)
                has_finished = b"shutting down" not in stream.read()
                expect(f"{name}: only Ctrl-C waits for an open request", has_finished, name == "Ctrl-C")
            expect(f"{name}: status", server.process.wait(PATIENCE_SECONDS), 0)
        expect(f"{name}: the ranking is saved", any((pc.home / "rankings").glob("*.bin")), True)
        with pc.serve(*options) as server:
            answer, cached = complete(server, prompt(name) + "Go on.", 8)
            expect(f"{name}: the next start reuses the conversation", (answer, cached > 180), (expected[name], True))
    with pc.serve(*options):
        second = subprocess.run(pc.varve("serve", TEST_MODEL, "--port", "0", *options), capture_output=True)
        expect("a second server is kept out of the folder", b"another process" in second.stderr, True)


class MockHub(http.server.BaseHTTPRequestHandler):
    """Serves the test model as owner/tiny. The first download, unlike a look at the header, stalls half-way."""

    model = TEST_MODEL.read_bytes()
    home = Path()
    starts: list[int] = []
    stalled = threading.Event()

    def do_GET(self) -> None:
        if "/api/" in self.path:
            listing = {"sha": "abc", "siblings": [{"rfilename": "tiny.gguf"}]}
            return self.answer(200, json.dumps(listing).encode(), {})
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not asked:
            return self.answer(200, self.model, {"ETag": f'"{hashlib.sha256(self.model).hexdigest()}"'})
        start, end = int(asked[1]), min(int(asked[2]) + 1, len(self.model))
        self.starts.append(start)
        self.answer(206, self.model[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(self.model)}"})

    do_HEAD = do_GET

    def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if status == 206 and not self.stalled.is_set() and any(self.home.rglob("*.pieces")):
                self.wfile.write(body[: len(body) // 2])
                self.stalled.set()
                self.rfile.read()
            elif self.command == "GET":
                self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def check_pull(pc: Pc) -> None:
    MockHub.home = pc.home
    half = len(MockHub.model) // 2
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        with subprocess.Popen(pc.varve("pull", "owner/tiny")) as first:
            wait_until("half of the download", MockHub.stalled.is_set)
            journal = next(pc.home.rglob("*.pieces"))
            wait_until("its journal", lambda: journal.read_bytes().endswith(half.to_bytes(8, "little")))
            first.kill()
        with pc.scanning(journal.with_suffix("")):
            second = subprocess.Popen(pc.varve("pull", "owner/tiny"), stdout=subprocess.DEVNULL)
            wait_until("the rest", lambda: journal.read_bytes().endswith(len(MockHub.model).to_bytes(8, "little")))
            time.sleep(1)
            expect("the pull waits for the scanner", second.poll(), None)
        expect("the pull goes on after it", second.wait(), 0)
        expect("it has resumed half-way", MockHub.starts[-1], half)
        hub.shutdown()
    [pulled] = pc.with_short_home().home.rglob("tiny.gguf")
    expect("the file is whole", pulled.read_bytes() == MockHub.model, True)
    with pc.scanning(pulled):
        removal = subprocess.Popen(pc.varve("rm", "owner/tiny"))
        time.sleep(2)
    expect("rm waits for the scanner", (removal.wait(), pulled.exists()), (0, False))


class Console:
    """A program in a console of its own, as after a double click."""

    def __init__(self, command: list[str]) -> None:
        self.screen, terminal = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", *command], stdin=terminal, stdout=terminal, stderr=terminal
        )
        os.close(terminal)
        self.output = b""

    def shows(self, text: str) -> bool:
        """Wine redraws its console with escapes, which also stand for spaces."""
        with contextlib.suppress(OSError):
            while select.select([self.screen], [], [], 0)[0]:
                self.output += os.read(self.screen, 1 << 16)
        plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\s", "", self.output.decode(errors="replace"))
        return text.replace(" ", "") in plain

    def wait_for(self, text: str) -> None:
        wait_until(f"the console shows {text}", lambda: self.shows(text))

    def press_enter(self) -> None:
        os.write(self.screen, b"\r")


def check_console(pc: Pc) -> None:
    for words, status in ((["inspect", FOLDER_NAME], 1), ([FOLDER_NAME], 2)):
        console = Console(pc.varve(*words))
        console.wait_for("Press Enter")
        expect("an error stays readable, in any script", console.shows(FOLDER_NAME), True)
        console.press_enter()
        expect("Enter closes the window", console.process.wait(PATIENCE_SECONDS), status)
    expect("a mistake in usage is red", bool(re.search(rb"\x1b\[[0-9;]*[39]1m", console.output)), True)
    shell = Console([WINE, "cmd", "/c", windows_path(Path(pc.exe)), "inspect", "absent.gguf"])
    expect("in a shell nothing waits", shell.process.wait(PATIENCE_SECONDS), 1)

    opened = pc.scratch / "opened.txt"
    browser = f'cmd /c echo %1 >>"{windows_path(opened)}"'
    subprocess.check_call([WINE, "reg", "add", r"HKCR\http\shell\open\command", "/ve", "/d", browser, "/f"])
    ports = [free_port(), free_port()]
    for port in ports:
        console = Console(pc.varve("--yes", TEST_MODEL, "--port", str(port), *SMALL_SERVER))
        console.wait_for("ready:")
        wait_until("the browser", opened.exists)
        os.write(console.screen, b"\x03")
        expect("Ctrl-C in the console stops the server", console.process.wait(PATIENCE_SECONDS), 0)
    expect("only the first start opens the page", opened.read_text().split(), [f"http://127.0.0.1:{ports[0]}/"])


def check_gpu(pc: Pc) -> None:
    pc = pc.with_short_home()
    mock = pc.scratch / "nvcuda.dll"
    compile_c("mock_gpu.c", mock, "-shared")
    compiler = pc.home / "nvrtc/nvrtc64_130_0.dll"
    compiler.parent.mkdir()
    shutil.copy(mock, compiler)
    if pc.nvrtc:
        shutil.copytree(pc.nvrtc, compiler.parent, dirs_exist_ok=True)

    def doctor() -> str:
        return subprocess.run(pc.varve("doctor"), cwd=pc.scratch, stdout=subprocess.PIPE, text=True).stdout

    expect("a driver in the working directory is ignored", "no NVIDIA driver" in doctor(), True)
    shutil.copy(mock, INSTALLED_DRIVER)
    try:
        report = doctor()
        for fact in ("CUDA 13.0", "Mock GPU, capability", "drives a display", "compiles a kernel"):
            expect(f"doctor: {fact}", fact in report or report, True)
        # The real one would take minutes for a whole model.
        shutil.copy(mock, compiler)
        reset = pc.scratch / "reset"
        os.environ["MOCK_RESET_FILE"] = windows_path(reset)
        refused = subprocess.run(pc.varve("run", TEST_MODEL, "Hi", "--gpu", "0"), stderr=subprocess.PIPE, text=True)
        expect("kernels that do nothing are refused", "its self-test finds" in refused.stderr or refused.stderr, True)
        with pc.serve("--gpu", "0", "--no-self-test") as server:
            for _ in range(2):
                reset.touch()
                wait_until("the loss of the GPU", lambda: not is_healthy(server.port))
                wait_until("the restart", lambda: is_healthy(server.port))
                expect("the server comes back after a reset", server.process.poll(), None)
            expect("only the first process waits for the server", count_processes_with(f"--port\0{server.port}"), 2)
        wait_until("the server's end with the process that waits", lambda: not is_healthy(server.port))
    finally:
        INSTALLED_DRIVER.unlink()


CHECKS = {
    "oracle": check_oracle,
    "sdks": check_sdks,
    "stops": check_stops,
    "pull": check_pull,
    "console": check_console,
    "gpu": check_gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exe", type=Path)
    parser.add_argument("--nvrtc", type=Path)
    parser.add_argument("--only", choices=CHECKS)
    arguments = parser.parse_args()
    os.environ["WINEPREFIX"] = str(PREFIX)
    INSTALLED_DRIVER.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        compile_c("desktop.c", scratch / "desktop.exe", "-municode")
        subprocess.check_call([WINE, "cmd", "/c", "exit"])
        # Wine's server would otherwise start and stop with each program.
        subprocess.call(["wineserver", "--kill"])
        subprocess.check_call(["wineserver", "--persistent"])
        try:
            for name in [arguments.only] if arguments.only else CHECKS:
                home = scratch.joinpath(name, *[FOLDER_NAME * 6] * 6)
                home.mkdir(parents=True)
                os.environ.update(VARVE_HOME=windows_path(home), HF_HOME=windows_path(home), HF_TOKEN="")
                CHECKS[name](Pc(str(arguments.exe.resolve()), scratch, home, arguments.nvrtc))
        finally:
            subprocess.call(["wineserver", "--kill"])


if __name__ == "__main__":
    main()
