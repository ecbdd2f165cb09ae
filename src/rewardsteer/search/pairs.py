"""The best and the worst answer of a search, as a preference pair."""

from typing import Any, NamedTuple

from rewardsteer.core.conversation import Conversation


class Ranked(NamedTuple):
    meets: float  # 0 if it meets all requirements, and less otherwise
    reward: float
    text: str


class Extremes:
    def __init__(self) -> None:
        self._ends: list[Ranked] = []

    def add(self, text: str, reward: float, shortfall: float) -> None:
        seen = [*self._ends, Ranked(-shortfall, reward, text)]
        self._ends = [max(seen), min(seen)]

    def pair(self, conversation: Conversation, as_chat: bool) -> dict[str, Any] | None:
        """In TRL's conversational format, or in its standard one for a model without a chat template."""
        if not self._ends or self._ends[0].meets < 0 or self._ends[0][:2] == self._ends[1][:2]:
            return None
        chosen, rejected = ([{"role": "assistant", "content": end.text}] if as_chat else end.text for end in self._ends)
        prompt = [message._asdict() for message in conversation.messages] if as_chat else conversation.transcript()
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
