#!/usr/bin/env python3
"""Puts deploy/nginx.conf in front of two servers on a small test model, and kills one of them.

check_gateway.py VARVE [--nginx PATH]
"""

import argparse
import contextlib
import http.client
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from serving import KEY, ROOT, Listener, expect, free_port, listening, serve_test_model

SESSIONS = [f"session-{number}" for number in range(24)]


@contextlib.contextmanager
def gateway(nginx: str, replicas: list[Listener]) -> Iterator[Listener]:
    """nginx with the shipped file, changed only in its ports."""
    port, site = free_port(), (ROOT / "deploy/nginx.conf").read_text()
    for shipped, actual in zip((8080, 8081, 8082), (port, *(replica.port for replica in replicas)), strict=True):
        site = site.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{actual}")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "nginx.conf")
        file.write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {scratch}\n{site} }}")
        with listening([nginx, "-e", "stderr", "-p", folder, "-c", str(file)], port) as listener:
            yield listener


@contextlib.contextmanager
def post(port: int, session: str, **fields: object) -> Iterator[http.client.HTTPResponse]:
    body = {
        "messages": [{"role": "user", "content": f"This is {session}. " * 20}],
        "ignore_eos": True,
        **fields,
    }
    headers = {"Authorization": f"Bearer {KEY}", "X-Claude-Code-Session-Id": session}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        yield connection.getresponse()


def replica_of(response: http.client.HTTPResponse) -> int:
    """The port that answered, which nginx lists after those that failed."""
    return int(response.headers["X-Varve-Replica"].rpartition(":")[2])


def ask(port: int, session: str) -> tuple[int, bool]:
    """The replica that answered, and whether it had most of the prompt cached."""
    with post(port, session, max_tokens=1) as response:
        usage = json.load(response)["usage"]
        return replica_of(response), usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] / 2


def count_running(port: int) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/slots", headers={"Authorization": f"Bearer {KEY}"})
        return sum(slot["is_processing"] for slot in json.load(connection.getresponse()))


def check(port: int, doomed: Listener, survivor: Listener) -> None:
    homes = {session: ask(port, session)[0] for session in SESSIONS}
    expect("both replicas get conversations", set(homes.values()), {doomed.port, survivor.port})
    again = [ask(port, session) for session in SESSIONS]
    expect("each returns to its cache", again, [(homes[session], True) for session in SESSIONS])

    with post(port, next(name for name in SESSIONS if homes[name] == doomed.port), stream=True) as stream:
        while b"reasoning_content" not in (line := stream.readline()) and line:
            pass
        expect("tokens arrive while the request runs", count_running(doomed.port), 1)
        doomed.process.kill()
        rest = None
        with contextlib.suppress(http.client.IncompleteRead):
            rest = stream.read()
        expect("the killed replica's stream ends as broken", rest, None)
    after = [ask(port, session) for session in SESSIONS]
    expect("the other replica answers every conversation", {replica for replica, _ in after}, {survivor.port})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    parser.add_argument("--nginx", default="nginx", metavar="PATH")
    args = parser.parse_args()
    with (
        serve_test_model(args.varve) as doomed,
        serve_test_model(args.varve) as survivor,
        gateway(args.nginx, [doomed, survivor]) as front,
    ):
        check(front.port, doomed, survivor)


if __name__ == "__main__":
    main()
