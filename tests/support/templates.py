"""The real chat templates that trl installs, each on a tokenizer of bytes."""

import re
from importlib.util import find_spec
from pathlib import Path

from rewardsteer.tokenization.chat import Chat
from support import tiny
from support.tokenizers import byte_level

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TAG = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|</?think>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(name):
    """Bytes, with the template's tags as special tokens. Olmo 3 spells its think tags with ordinary ones."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    pretrained = byte_level(source, think_tokens=not name.startswith("olmo3_think"))
    pretrained.add_tokens(sorted(set(TAG.findall(source)) - {"<think>", "</think>"}), special_tokens=True)
    return pretrained


def chat_for(pretrained, template=None):
    return Chat(pretrained, 99_999, frozenset({tiny.END}), template)


def encode(pretrained, text):
    return tuple(pretrained.encode(text, add_special_tokens=False))
