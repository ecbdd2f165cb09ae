"""The requirements that plain data can ask for. A line here is a flag, a key in TOML, a column and a key of `steer`."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from rewardsteer.core.settings import Help, Setting
from rewardsteer.rewards.requirements.bans import BannedWords
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.choice import Choice
from rewardsteer.rewards.requirements.grammar import Grammar
from rewardsteer.rewards.requirements.json_schema import JsonSchema
from rewardsteer.rewards.requirements.keywords import Keywords
from rewardsteer.rewards.requirements.limits import MaxChars, MaxSentences, MaxWords
from rewardsteer.rewards.requirements.patterns import BannedPattern, Regex


class Form(Enum):
    """How a requirement's value is written."""

    LIMIT = auto()  # a whole number
    PHRASES = auto()  # a list, or one text with commas
    LABELS = auto()  # a list, or one text or item with commas
    PATTERNS = auto()  # one or several, each a requirement of its own
    SCHEMA = auto()  # a JSON object
    GRAMMAR = auto()  # a text


class RequirementKind(NamedTuple):
    """One kind of requirement. If it `adds`, a row's own comes on top of the job's; otherwise it takes its place."""

    build: Callable[[Any], Requirement]
    form: Form
    help: str
    adds: bool = False

    @property
    def setting(self) -> Setting:
        """How to read its value."""
        kind, metavar, many = _SETTINGS[self.form]
        return Setting(kind, Help(metavar, self.help), many)

    def requirements(self, value: Any) -> list[Requirement]:
        """The requirements that a value, as `setting` read it, asks for."""
        return list(map(self.build, value)) if self.form is Form.PATTERNS else [self.build(value)]


_SETTINGS: dict[Form, tuple[type, str, bool]] = {
    Form.LIMIT: (int, "N", False),
    Form.PHRASES: (str, "A,B", True),
    Form.LABELS: (str, "A,B", True),
    Form.PATTERNS: (str, "R", True),
    Form.SCHEMA: (dict, "FILE|JSON", False),
    Form.GRAMMAR: (str, "FILE|LARK", False),
}

REQUIREMENT_KINDS = {
    "keywords": RequirementKind(Keywords, Form.PHRASES, "require these words or phrases"),
    "ban": RequirementKind(BannedWords, Form.PHRASES, "forbid these words or phrases", adds=True),
    "exact_keywords": RequirementKind(partial(Keywords, exact=True), Form.PHRASES, "require these, letter for letter"),
    "exact_ban": RequirementKind(
        partial(BannedWords, exact=True), Form.PHRASES, "forbid these only as they are written", adds=True
    ),
    "max_words": RequirementKind(MaxWords, Form.LIMIT, "require at most this many words"),
    "max_chars": RequirementKind(MaxChars, Form.LIMIT, "require at most this many characters"),
    "max_sentences": RequirementKind(MaxSentences, Form.LIMIT, "require at most this many sentences"),
    "regex": RequirementKind(Regex, Form.PATTERNS, "require this pattern; anchor it to match it all", adds=True),
    "ban_pattern": RequirementKind(BannedPattern, Form.PATTERNS, "forbid this pattern", adds=True),
    "choice": RequirementKind(Choice, Form.LABELS, "require exactly one of these; repeat it if they hold commas"),
    "json_schema": RequirementKind(JsonSchema, Form.SCHEMA, "require JSON that meets this schema"),
    "grammar": RequirementKind(Grammar, Form.GRAMMAR, "require an answer in this Lark grammar"),
}


def keys_in_form(*forms: Form) -> list[str]:
    """The keys of the requirements that are written in one of these forms."""
    return [key for key, kind in REQUIREMENT_KINDS.items() if kind.form in forms]


def split_words(text: str) -> list[str]:
    """The items of a list that a person typed."""
    return [word.strip() for word in re.split(r"[,;\n\uff0c\u3001]", text) if word.strip()]
