"""Reads dialogues that are written as in HH-RLHF: one text, with "Human:" and "Assistant:" before the turns."""

import re

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}


def is_transcript(text: object) -> bool:
    """Whether a value is such a dialogue."""
    return isinstance(text, str) and text.lstrip().startswith("Human:")


def read_transcript(text: str) -> list[dict[str, str]]:
    """The dialogue as messages. Two turns in a row by one speaker become one, as chat templates insist."""
    _, *parts = _SPEAKER.split(text.replace("\r\n", "\n"))
    messages: list[dict[str, str]] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        if messages and messages[-1]["role"] == _ROLES[speaker]:
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{content.strip()}".strip()
        else:
            messages.append({"role": _ROLES[speaker], "content": content.strip()})
    return messages
