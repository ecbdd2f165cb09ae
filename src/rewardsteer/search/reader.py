"""Reads a draft's text from its tokens, and decides where the draft ends."""

from collections.abc import Callable
from dataclasses import replace

from rewardsteer.core.stops import find_stop
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.search.draft import Draft, FinishReason
from rewardsteer.tokenization.call_finder import CallFinder
from rewardsteer.tokenization.chat import Chat

DraftTest = Callable[[Draft], bool]


class DraftReader:
    """A draft ends at an end token, a stop string, a tool call or its token limit, or past a length limit."""

    def __init__(self, chat: Chat, requirements: Requirements) -> None:
        self._chat = chat
        self._requirements = requirements

    def room(self, draft: Draft) -> int:
        """How many more tokens the draft may take."""
        return min(draft.sampling.max_tokens, self._chat.context - len(draft.prompt.tokens)) - len(draft.tokens)

    def ends_by_text(self, draft: Draft) -> bool:
        """Whether its text can end it, which a backend that sees only tokens cannot tell."""
        return bool(draft.sampling.stop or draft.prompt.calls) or (draft.is_answer and self._requirements.need_ending)

    def read(self, draft: Draft, tokens: Tokens) -> Draft:
        """The draft with `tokens` in place of its own."""
        reading = self._chat.read(draft.prompt, tokens, draft.reading)
        stops_from = self._stops_from(draft, tokens)
        stop = None if stops_from is None else find_stop(reading.text, draft.sampling.stop, stops_from)
        reason: FinishReason | None = None
        if stop is not None or (tokens and tokens[-1] in self._chat.end_tokens):
            reason = "stop"
        elif len(tokens) - len(draft.tokens) >= self.room(draft) or self._overruns(draft, reading.text):
            reason = "length"
        read = replace(
            draft,
            tokens=tokens,
            text=reading.text[:stop],
            finish_reason=reason,
            thoughts=reading.thoughts,
            in_thought=reading.in_thought,
            reading=reading,
            stops_from=stops_from,
        )
        return _ended_at_call(read, draft.prompt.calls, stop is not None) if draft.prompt.calls else read

    def _overruns(self, draft: Draft, text: str) -> bool:
        return draft.is_answer and self._requirements.overrun(text)

    def _stops_from(self, draft: Draft, tokens: Tokens) -> int | None:
        """A stop string counts only after `min_tokens`, as an end token does."""
        least = draft.sampling.min_tokens
        if not draft.sampling.stop or len(tokens) < least:
            return None
        if draft.stops_from is not None and tokens[:least] == draft.tokens[:least]:
            return draft.stops_from
        return len(self._chat.read(draft.prompt, tokens[:least], draft.reading).text)


def _ended_at_call(draft: Draft, calls: CallFinder, has_stopped: bool) -> Draft:
    """The draft as finished if it has begun a call. Its text never has any of one."""
    assert draft.reading
    finding = calls.find(draft.tokens, draft.reading.thought, draft.finding)
    draft = replace(draft, finding=finding, call_start=None)
    if finding.call_start is not None and not has_stopped:
        text = calls.before_call(draft.text)
        return replace(draft, text=text, finish_reason="stop", in_thought=False, call_start=finding.call_start)
    return replace(draft, text=calls.before_any_opener(draft.text)) if draft.finish_reason != "stop" else draft


class Follower:
    """Reads one row's tokens as they come, one at a time, so that it ends at the same token on every backend."""

    def __init__(
        self, reader: DraftReader, draft: Draft, until: DraftTest | None, commit: Callable[[str], None] | None
    ) -> None:
        self.draft = draft
        self._reader = reader
        self._until = until
        self._commit = commit
        self._start = len(draft.tokens)
        self._ended = False

    def __call__(self, added: Tokens) -> bool:
        """Take all that the row has generated so far, and say whether it should end."""
        for token in added[len(self.draft.tokens) - self._start :]:
            if self._ended:
                break
            self.draft = self._reader.read(self.draft, (*self.draft.tokens, token))
            halted = self._until is not None and self._until(self.draft)
            self._ended = halted or self.draft.finished
            if self._commit and not halted:
                self._commit(self.draft.text)
        return self._ended
