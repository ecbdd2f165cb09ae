"""Pages that show a search. Each is one file with nothing to fetch, and its script sets text only as text."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.result import Result

FORMAT = 1
SHARED_SCRIPTS = ("elements.js", "beams.js", "search.js")
ALLOWED = "style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def trace_page(conversation: Conversation, result: Result) -> str:
    """A page that shows a result and the search that found it."""
    data = {
        "format": FORMAT,
        "messages": [message._asdict() for message in conversation.messages],
        "result": result.to_dict(),
    }
    embedded = json.dumps(data, default=str).replace("<", "\\u003c")
    return _page(
        "rewardsteer trace", f'<main></main><script type="application/json" id="data">{embedded}</script>', "trace.js"
    )


@cache
def playground_page() -> str:
    """The server's page for trying requests."""
    return _page("rewardsteer playground", _read("playground.html"), "form.js", "playground.js")


def _page(title: str, body: str, *scripts: str) -> str:
    script = "\n".join(map(_read, (*SHARED_SCRIPTS, *scripts)))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; {ALLOWED}"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{_read('style.css')}</style></head>"
        f"<body>{body}<script>{script}</script></body></html>\n"
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
