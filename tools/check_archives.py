#!/usr/bin/env python3
"""Installs the release archives as a user would, in a folder with a space in its name, and has each answer.

    check_archives.py LINUX.tar.gz WINDOWS.zip --glibc SYSROOT [--model MODEL]

The Linux program also runs on the glibc in SYSROOT, and the Windows one runs under Wine. `pwsh` must be on the path.
The default model, granite, is downloaded if it is absent. Another must also know the capital of France.
"""

import argparse
import functools
import http.server
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from serving import ROOT, expect

QUESTION = ["What is the capital of France?", "--gpu", "none", "--temperature", "0", "--max-tokens", "12"]

Command = list[str | Path]


def check_answer(what: str, program: Command, model: str, folder: Path) -> None:
    environment = {**os.environ, "VARVE_HOME": str(folder / "home")}
    command = [*program, "run", model, *QUESTION]
    answer = subprocess.check_output(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, text=True)
    expect(f"{what} answers {answer.strip()!r}", "Paris" in answer, True)


def check_installer(archive: Path, install: Callable[[str], Command], program: Path, folder: Path) -> None:
    """It refuses a damaged archive and one without a checksum, installs from a URL, and upgrades from a path."""
    downloads = folder / f"{archive.suffix} downloads"
    downloads.mkdir()
    copy = Path(shutil.copy(archive, downloads))
    shutil.copy(f"{archive}.sha256", downloads)
    environment = {**os.environ, "HOME": str(folder), "XDG_DATA_HOME": "", "POWERSHELL_TELEMETRY_OPTOUT": "1"}
    run = functools.partial(subprocess.run, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)

    copy.write_bytes(archive.read_bytes()[:-1])
    alone = shutil.copy(archive, downloads / f"alone{archive.suffix}")
    for source, cause in ((str(copy), "checksum"), (str(alone), ".sha256 to verify"), ("absent", "no file")):
        refusal = run(install(source))
        expect(
            f"{program.name}: {cause}",
            (refusal.returncode, cause in refusal.stderr, program.exists()),
            (1, True, False),
        )
    shutil.copy(archive, copy)

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(downloads))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for source in (f"http://127.0.0.1:{server.server_port}/{archive.name}", str(copy)):
            outcome = run(install(source))
            expect(f"installs {source}", (outcome.returncode, outcome.stderr, program.exists()), (0, "", True))
        server.shutdown()


def unpack(archive: Path, folder: Path) -> Path:
    shutil.unpack_archive(archive, folder / archive.suffix)
    [files] = (folder / archive.suffix).iterdir()
    expect("it has the crates' licences", "tokio v" in (files / "licenses/crates.txt").read_text(), True)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("linux", type=Path)
    parser.add_argument("windows", type=Path)
    parser.add_argument("--glibc", type=Path, required=True)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="my programs ") as name:
        folder = Path(name)
        linux, windows = unpack(arguments.linux, folder), unpack(arguments.windows, folder)
        model = arguments.model or subprocess.check_output([linux / "varve", "pull", "granite"], text=True).strip()
        model = os.path.abspath(model)

        check_answer("the tar", [linux / "varve"], model, folder)
        libraries = arguments.glibc.resolve() / "lib64"
        loader: Command = [libraries / "ld-2.28.so", "--library-path", libraries]
        check_answer("the tar on glibc 2.28", [*loader, linux / "varve"], model, folder)
        check_answer("the zip", [ROOT / "tools/wine/run", windows / "varve.exe"], model, folder)

        program = folder / ".local/bin/varve"
        check_installer(arguments.linux, lambda source: ["sh", linux / "deploy/install.sh", source], program, folder)
        check_answer("the installed program", [program], model, folder)
        unit = folder / ".local/share/systemd/user/varve.service"
        environment = {**os.environ, "HOME": name, "XDG_RUNTIME_DIR": name}
        verdict = subprocess.run(["systemd-analyze", "--user", "verify", unit], env=environment, capture_output=True)
        expect("systemd accepts the user unit", (verdict.returncode, verdict.stderr), (0, b""))

        program = folder / "Programs/varve [1]/varve.exe"
        script: Command = ["pwsh", "-NoProfile", "-File", windows / "deploy/install.ps1", "-FilesOnly"]
        script += ["-Destination", program.parent]
        check_installer(arguments.windows, lambda source: [*script, source], program, folder)
        expect("it has installed the manual too", (program.parent / "docs/windows.md").exists(), True)


if __name__ == "__main__":
    main()
