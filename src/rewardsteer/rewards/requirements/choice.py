"""The requirement that an answer be one of a few labels."""

import asyncio
from collections.abc import Iterable, Sequence

from rewardsteer.backends.base import ServerFormat
from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.token_filter import AnswerLimits, TokenFilter
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.structure.choice_filter import ChoiceFilter
from rewardsteer.tokenization.chat import EncodedPrompt

MAX_LABELS = 1000
MAX_LABEL = 200  # characters


class Choice(Constraint):
    """The answer is exactly one of `labels`, chosen by the probability of the whole label."""

    name = "choice"
    judges_prefixes = False
    fixes_form = True

    def __init__(self, labels: Iterable[str]) -> None:
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise InputError('Choice takes a list, as in Choice(["yes", "no"]).')
        self.labels = tuple(dict.fromkeys(check_text("Each label of Choice", label).strip() for label in labels))
        if not self.labels or "" in self.labels:
            raise InputError("Choice needs at least one label, and none may be empty.")
        if len(self.labels) > MAX_LABELS or max(map(len, self.labels)) > MAX_LABEL:
            raise InputError(f"Choice takes at most {MAX_LABELS:,} labels of at most {MAX_LABEL} characters.")
        self.server_format = ServerFormat({"type": "string", "enum": list(self.labels)}, str)

    def instruction(self, conversation: Conversation) -> str:
        return ask_for_one_of(self.labels)

    async def token_filter(self, prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> TokenFilter:
        return await asyncio.to_thread(ChoiceFilter, self.labels, prompt, limits, context)

    def measure(self, response: Response) -> float:
        is_met = response.text.strip() in self.labels
        return float(is_met or not (response.finished or self.rules_out(response.text)))

    def rules_out(self, text: str) -> bool:
        return not any(label.startswith(text.lstrip()) for label in self.labels) and text.strip() not in self.labels

    def parse(self, text: str) -> str:
        return text.strip()

    def contradicts(self, other: Requirement) -> str | None:
        if isinstance(other, Constraint) and all(other.measure(Response(label)) < 1 for label in self.labels):
            return f"No label of the choice meets {other.name}: change one of them."
        return None


def ask_for_one_of(labels: Sequence[str]) -> str:
    """The sentence that asks a policy for one of `labels`. Quotation marks make small models take the first."""
    separator = " | " if any("," in label for label in labels) else ", "
    return f"Answer only with one of: {separator.join(labels)}."
