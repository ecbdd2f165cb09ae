"""The finished answers that a search has scored, and how they rank."""

from typing import Any, NamedTuple

from rewardsteer.core.conversation import Conversation
from rewardsteer.search.draft import Draft


class Standing(NamedTuple):
    """How good a draft is. As a tuple it ranks by requirements first, so no reward can outbid them."""

    met: float  # 0 if it meets all requirements, and down to -1 for each that it misses
    reward: float


def final_rank(draft: Draft, standing: Standing) -> tuple[bool, float, bool, float]:
    """The order of finished answers: one that got past its thought, then requirements, a complete one, and reward."""
    return not draft.in_thought, standing.met, draft.is_complete, standing.reward


class Candidates:
    """Each distinct finished answer, with its standing."""

    def __init__(self) -> None:
        self._by_text: dict[str, tuple[Draft, Standing]] = {}

    def add(self, draft: Draft, standing: Standing) -> None:
        """Remember `draft`, if it is a finished answer."""
        if draft.finished and draft.is_answer and not draft.in_thought:
            known = self._by_text.get(draft.text)
            if known is None or draft.is_complete > known[0].is_complete:
                self._by_text[draft.text] = draft, standing

    def ranked(self) -> list[tuple[Draft, Standing]]:
        """Best first."""
        return sorted(self._by_text.values(), key=lambda each: final_rank(*each), reverse=True)

    def pair(self, answer: Draft, conversation: Conversation, as_chat: bool) -> dict[str, Any] | None:
        """The best and worst complete answers, in TRL's conversational format or else in its standard one."""
        complete = [each for each in self.ranked() if each[0].is_complete]
        losers = [each for each in complete[1:] if each[0].text != answer.text]
        if not losers or complete[0][1].met < 0 or complete[0][1] == losers[-1][1]:
            return None
        texts = (complete[0][0].text, losers[-1][0].text)
        chosen, rejected = ([{"role": "assistant", "content": text}] if as_chat else text for text in texts)
        prompt = [message._asdict() for message in conversation.messages] if as_chat else conversation.transcript()
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
