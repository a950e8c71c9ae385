#!/usr/bin/env python3
"""Records what Jinja2 renders, set up as in transformers, for the tests in reference.rs.

    make_expected.py TEMPLATE_FOLDER

Reads conversations.json and snippets.json. Writes each snippet's text into snippets.json, and into
expected.json the SHA-256 of each conversation's prompt under each template, or the error that it raises.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class RaisedError(Exception):
    """A template called raise_exception."""


def raise_exception(message: str) -> NoReturn:
    raise RaisedError(message)


def render(source: str, chat: dict[str, Any]) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
    environment.globals["raise_exception"] = raise_exception
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    return environment.from_string(source).render(defaults | chat)


def outcome(source: str, chat: dict[str, Any]) -> str:
    try:
        return hashlib.sha256(render(source, chat).encode()).hexdigest()
    except RaisedError as error:
        return f"refused: {error}"
    except (TemplateError, TypeError):
        return "failed"


def main() -> None:
    here = Path(__file__).parent
    chats = json.loads((here / "conversations.json").read_text())
    snippets = json.loads((here / "snippets.json").read_text())
    results = {
        "snippets.json": {source: render(source, {}) for source in snippets},
        "expected.json": {
            path.name: {name: outcome(path.read_text(), chat) for name, chat in chats.items()}
            for path in sorted(Path(sys.argv[1]).glob("*.jinja"))
        },
    }
    for name, result in results.items():
        (here / name).write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
