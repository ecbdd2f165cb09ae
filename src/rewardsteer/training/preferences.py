"""Reads preference pairs: HH-RLHF transcripts, TRL's formats, and what `batch` writes."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.data.cells import Cells, read_items, structured
from rewardsteer.data.readers import Source, is_blank
from rewardsteer.data.transcripts import is_transcript, read_transcript
from rewardsteer.errors import InputError


class Preference(NamedTuple):
    """Two answers to one conversation, the better first."""

    conversation: Conversation
    chosen: str
    rejected: str
    columns: Mapping[str, Any]  # as the file had them


class UnusableError(InputError):
    """A well-formed pair that teaches nothing. Public data has a few, so they are counted and left out."""


def read_preferences(sources: Sequence[Source], skipped: Counter[str]) -> list[Preference]:
    """The usable pairs in these files. The others are counted in `skipped`, by the reason."""

    def usable(row: Cells) -> Preference | None:
        try:
            return _preference(row)
        except UnusableError as reason:
            skipped[str(reason)] += 1
            return None

    found = [each for source in sources for each in read_items(source, usable) if each]
    if not found:
        why = "".join(f"; in {count:,}, {reason}" for reason, count in skipped.items())
        raise InputError(f"{', '.join(str(source.path) for source in sources)} has no usable pairs{why}.")
    return found


def split(preferences: list[Preference], share: float, seed: int) -> tuple[list[Preference], list[Preference]]:
    """Pairs to train on, and pairs to hold out. Dialogues that open alike stay on one side."""
    openings = sorted(
        {_opening(each) for each in preferences}, key=lambda text: hashlib.blake2b(f"{seed} {text}".encode()).digest()
    )
    if len(openings) < 2:
        raise InputError("All pairs have the same prompt, so none can be held out: give more, or --held-out FILE.")
    held = set(openings[: min(len(openings) - 1, max(1, round(share * len(openings))))])
    seen = [each for each in preferences if _opening(each) not in held]
    return seen, [each for each in preferences if _opening(each) in held]


def without(preferences: list[Preference], held_out: list[Preference], skipped: Counter[str]) -> list[Preference]:
    """The pairs that are not also held out."""
    unseen = {each[:3] for each in held_out}
    kept = [each for each in preferences if each[:3] not in unseen]
    if not kept:
        raise InputError("Every pair is also in --held-out, which leaves none to train on: give it other pairs.")
    skipped += Counter({"they are also held out": len(preferences) - len(kept)})
    return kept


def _opening(preference: Preference) -> str:
    first = next(message for message in preference.conversation.messages if message.role == "user")
    return " ".join(first.content.casefold().split())


def _preference(row: Cells) -> Preference:
    cells = row["pair"] if "pair" in row and "chosen" not in row else row  # A batch's output nests its pair.
    if not isinstance(cells, dict):
        raise UnusableError("the search found no pair")
    if "chosen" not in cells or "rejected" not in cells:
        raise InputError(f"A pair needs the columns chosen and rejected, and this has {', '.join(cells)}.")
    prompt = None if is_blank(cells.get("prompt")) else _messages_or_text(cells["prompt"])
    chosen, rejected = (_messages_or_text(cells[side] or "") for side in ("chosen", "rejected"))
    if chosen == rejected:
        raise UnusableError("both answers are the same")
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str) and not is_transcript(chosen):
        prompt, chosen, rejected = _split_off_prompt(chosen, rejected)
    (context, good), (other, bad) = (_last_turn(_dialogue(prompt, answer)) for answer in (chosen, rejected))
    if context != other:
        raise UnusableError("the two sides differ before their last turn")
    return Preference(Conversation.parse(context), good, bad, row.columns)


def _messages_or_text(value: object) -> Any:
    """A cell as messages or as text. Messages come as JSON, but an answer may start with a bracket too."""
    if isinstance(value, str) and not "".join(value[:40].split()).startswith(('[{"role"', '[{"content"')):
        return value
    if not isinstance(messages := structured(value), list):
        raise InputError(f"A prompt or an answer must be text or a list of chat messages, not {value!r}.")
    return messages


def _split_off_prompt(chosen: str, rejected: str) -> tuple[str, str, str]:
    """TRL's implicit prompt: the words that both texts start with."""
    shared = chosen[: common_prefix_length(chosen, rejected)]
    end = max(shared.rfind(" "), shared.rfind("\n"))
    if not shared[: max(end, 0)].strip():
        raise InputError("The pair has no prompt: add a column named prompt.")
    return shared[:end], chosen[end:], rejected[end:]


def _dialogue(prompt: Any, answer: Any) -> list[Any]:
    if isinstance(answer, str) and is_transcript(whole := answer if prompt is None else prompt):
        joint = "" if prompt is None or whole.rstrip().endswith("Assistant:") else "\n\nAssistant:"
        return read_transcript(whole if prompt is None else whole + joint + answer)
    turns = [{"role": "assistant", "content": answer.strip()}] if isinstance(answer, str) else answer
    if prompt is None or len(turns) > 1:  # Some sets repeat the prompt beside whole dialogues.
        return turns
    return [*([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt), *turns]


def _last_turn(messages: list[Any]) -> tuple[list[Any], str]:
    if len(messages) < 2 or not isinstance(messages[-1], dict) or messages[-1].get("role") != "assistant":
        raise InputError("Each side of a pair must be a prompt and then the assistant's answer.")
    if isinstance(messages[-2], dict) and is_blank(messages[-2].get("content")):
        raise UnusableError("the prompt is empty")
    return messages[:-1], check_text("An answer", messages[-1].get("content"))
