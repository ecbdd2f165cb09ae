"""Keeps the material in an instruction (code, an article, a table) safe from mutation."""

import re
from typing import NamedTuple, Self

MAX_REQUEST = 400  # characters; anything longer has material in it

_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+")
_MATERIAL = re.compile(
    r"""
      "[^"]+" | \u201c[^\u201d]+\u201d | (?<!\w)'[^']+'(?!\w) | `[^`]+`  # quoted
    | (?<=:\s).*[^\s.?!]                                                 # after a colon
    | \S*[\d=<>(){}\[\]/\\_@$](?:\S*[^\s.,?!])?                          # numbers, code and links
    """,
    re.VERBOSE,
)


class Instruction(NamedTuple):
    """`request` is the part that mutates.

    No rule can tell a request from its material every time, so nothing is ever cut out. Where there is material that
    a rewrite does not repeat, the `original` stays whole and the rewritten request follows it.
    """

    text: str
    request: str
    original: str

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(text, _request_in(text), text)

    def rewritten(self, request: str) -> Self:
        original = self.original.strip()
        replaces = _is_short_line(original) and all(part in request for part in _MATERIAL.findall(original))
        return self._replace(text=request if replaces else f"{self.original}\n\n{request}", request=request)


def _is_short_line(text: str) -> bool:
    return "\n" not in text and len(text) <= MAX_REQUEST


def _request_in(text: str) -> str:
    """People put the request before its material or after it. Questions and short lines are the likelier end."""
    text = text.strip()
    if _is_short_line(text):
        return text
    lines = [line.strip() for line in _FENCED.sub("\n", text).splitlines() if line.strip()] or [text.splitlines()[0]]
    first, last = lines[0], lines[-1]
    asks_last = last.endswith("?") or text.startswith(("```", "|")) or len(last) <= MAX_REQUEST < len(first)
    use_last = asks_last and not first.endswith((":", "?"))
    line = last if use_last else first
    if len(line) > MAX_REQUEST:
        line = _SENTENCE_END.split(line)[-1 if use_last else 0]
    return line[:MAX_REQUEST]
