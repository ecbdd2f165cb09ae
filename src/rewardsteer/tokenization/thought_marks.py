"""How each family of reasoning models marks a thought, and how its template turns thinking on and off."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ThoughtMarks(NamedTuple):
    """The texts around a thought, each of which may be any number of tokens."""

    opening: str
    closing: str
    ending: str  # all that the model writes between a thought and its answer
    header: str = ""  # what every answer follows, where the model writes on named channels

    def is_open_after(self, prompt: str) -> bool:
        """Whether a rendered prompt ends by opening a thought."""
        return prompt.rstrip().endswith(self.opening.strip())

    def is_over_after(self, prompt: str) -> bool:
        """Whether a rendered prompt ends where the answer begins."""
        return prompt.rstrip().endswith((self.header or self.closing).strip())

    def skipped(self, prompt: str) -> str:
        """A rendered prompt, taken past the thought where its end shows that one would follow."""
        if self.is_open_after(prompt):
            return prompt + (self.ending if prompt.endswith("\n") else self.ending.strip())
        return prompt if self.is_over_after(prompt) else prompt + self.header


def _on_channels(opening: str, closing: str, next_message: str, header: str) -> ThoughtMarks:
    return ThoughtMarks(opening, closing, closing + next_message + header, header)


THINK_TAGS = ThoughtMarks("<think>", "</think>", "\n</think>\n\n")  # Qwen, DeepSeek, GLM, Olmo 3 and most others
_GPT_OSS = _on_channels(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)
_MUSE = _on_channels(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>")
_INKLING = _on_channels("<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>")
# Each family by a text that only its templates or vocabularies have.
FAMILIES = {
    "<|channel|>": _GPT_OSS,
    "to=self": _MUSE,
    "<|content_thinking|>": _INKLING,
    "<channel|>": ThoughtMarks("<|channel>thought", "<channel|>", "\n<channel|>"),  # Gemma 4
    "[THINK]": ThoughtMarks("[THINK]", "[/THINK]", "[/THINK]"),  # Mistral
    "<think>": THINK_TAGS,
    "</think>": THINK_TAGS,
}

_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OPTIONAL_SPACE = re.compile(r"\\s\*|\\n\?")
_LITERAL = re.compile(r"(?:\\\W|[^\\|()\[\]{}?*+.^$])+")


def marks_of(pretrained: "PreTrainedTokenizerBase", source: str | None, tokenizer: Tokenizer) -> ThoughtMarks | None:
    """A model's marks, as its response template tells them, or else its chat template, vocabulary or name."""
    found = [
        _from_response_template(getattr(pretrained, "response_template", None) or {}),
        *(marks for sign, marks in FAMILIES.items() if sign in (source or "")),
        *(marks for sign, marks in FAMILIES.items() if tokenizer.token_id(sign) is not None),
        # Phi-4-mini-reasoning spells the tags with ordinary tokens, and its template says nothing of them.
        THINK_TAGS if re.search("(?i)reasoning|think", PurePath(pretrained.name_or_path).name) else None,
    ]
    return next(filter(None, found), None)


def thinking_switches(source: str, thinking: bool | None) -> dict[str, Any]:
    """The variables with which this template turns thinking on or off."""
    if thinking is None:
        return {}
    switches: dict[str, Any] = {"enable_thinking": thinking}
    if re.search(r"(?<![\w.])thinking is (not )?defined", source):  # DeepSeek V3.1
        switches["thinking"] = thinking
    if re.search(r"reasoning_effort not in \['none', 'high'\]", source):  # Mistral
        switches["reasoning_effort"] = "high" if thinking else "none"
    return switches


def _from_response_template(template: Mapping[str, Any]) -> ThoughtMarks | None:
    fields = template.get("fields", {})
    thought: Mapping[str, Any] = next((fields[name] for name in _THOUGHT_FIELDS if name in fields), {})
    closing = _mark(thought, "close")
    if known := next((marks for marks in FAMILIES.values() if marks.closing == closing), None):
        return known
    opening = _mark(thought, "open")
    header = _mark(fields.get("content", {}), "open")
    if not (opening and closing):
        return None
    return _on_channels(opening, closing, _mark(template, "start_anchor") if header else "", header)


def _mark(field: Mapping[str, Any], key: str) -> str:
    """A mark that is given as text, as the first of a list, or as a pattern that is text and optional space."""
    given = field.get(key)
    if given:
        return str(given if isinstance(given, str) else given[0]).rstrip()
    pattern = _OPTIONAL_SPACE.sub("", field.get(f"{key}_pattern", ""))
    return re.sub(r"\\(\W)", r"\1", pattern) if _LITERAL.fullmatch(pattern) else ""
