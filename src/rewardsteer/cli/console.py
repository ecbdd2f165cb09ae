"""Standard input, output and error. Output carries results alone."""

import argparse
import json
import sys
import textwrap
from enum import IntEnum
from typing import NoReturn

from rewardsteer.core.result import Event
from rewardsteer.errors import InputError


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, like all the others."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class Status(IntEnum):
    """The exit status of a command."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    UNMET = 3
    BAD_ROWS = 4
    INTERRUPTED = 130


def text_or_input(given: str | None, what: str) -> str:
    """An argument's text, or standard input's if the argument is left out or is "-"."""
    if given is not None and given != "-":
        return given
    data = b"" if sys.stdin is None or (given is None and sys.stdin.isatty()) else sys.stdin.buffer.read()
    if not data:
        raise InputError(f"Give the {what} as an argument, or on standard input.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not UTF-8 (byte {error.start}): save it as UTF-8.") from None


def say(message: str) -> None:
    """Print a line of progress, to standard error."""
    print(message, file=sys.stderr, flush=True)


def show(text: str, end: str = "\n") -> None:
    """Print a result, as UTF-8 whatever the locale, which may lack the answer's characters."""
    sys.stdout.buffer.write((text + end).encode())
    sys.stdout.flush()


def show_json(value: object) -> None:
    """Print a result as one line of JSON."""
    show(json.dumps(value, ensure_ascii=False))


def describe(event: Event) -> str | None:
    """A line of progress, for the events that are worth one."""
    match event:
        case {"event": "mutation", "failure": None, "reply": reply}:
            return f"mutation: {_start(reply)}"
        case {"event": "mutation", "failure": failure}:
            return f"mutation failed: {failure}"
        case {"event": "scores", "beams": beams}:
            rewards = " ".join("thinking" if beam["reward"] is None else f"{beam['reward']:.2f}" for beam in beams)
            return f"{max(beam['tokens'] for beam in beams)} tokens, rewards {rewards}"
        case {"event": "rejection", "beams": beams}:
            return f"dropped the worst {len(beams)}"
        case {"event": "turn", "position": position, "taken": taken, "greedy": greedy}:
            return f"token {position}: {taken['token']!r} instead of {greedy['token']!r}"
        case {"event": "samples", "samples": samples}:
            return "\n".join(f"sample {_verdict(sample['problem'])}: {_start(sample['text'])}" for sample in samples)
        case {"event": "detour", "dropped": dropped}:
            return f"took back {_start(dropped)!r}, which broke a ban"
        case {"event": "vote", "tally": tally}:
            return "votes: " + (", ".join(f"{each['votes']} for {_start(each['answer'])}" for each in tally) or "none")
        case {"event": "repair", "how": how}:
            return f"{how} to meet the requirements"
    return None


def _verdict(problem: str | None) -> str:
    return "accepted" if problem is None else f"dropped ({problem})"


def _start(text: str) -> str:
    return textwrap.shorten(text, 80, placeholder="...")
