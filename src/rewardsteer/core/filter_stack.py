"""How a sequence's token filters combine, and how a token is drawn from a few without a device."""

import math
import random
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import accumulate

from rewardsteer.core.decoding import COLDEST, Decoding, Logprobs, Pick
from rewardsteer.core.digest import digest
from rewardsteer.core.token_filter import ANY_TOKEN, Mask, Penalty, allows, mask_of
from rewardsteer.core.tokens import Tokens

LEAST_LOGPROB = -1e4  # stands for a probability of 0, where one token must be drawn all the same
MOST_REDRAWS = 8  # at one position, so that no filter can stall a step

_cached_mask_of = lru_cache(256)(mask_of)


class FilterStack:
    """The states of all of one sequence's filters. Where they conflict, the earlier filter wins."""

    def __init__(self, decoding: Decoding, tokens: Tokens) -> None:
        split = len(tokens) - decoding.position
        self._decoding = decoding
        self._states = [each.start(tokens[:split], tokens[split:]) for each in decoding.filters]
        self._generated = 0
        self._redraws = 0

    @property
    def waits(self) -> bool:
        """Whether the sequence must pause for a filter."""
        return any(state.waits for state in self._states)

    def decide(self) -> Pick | None:
        """The next token, if the filters settle it without the model."""
        how = self._decoding
        for state in self._states:
            if logits := state.logits(how.temperature):
                return draw(normalized(logits), how, self._generated)
        for state in self._states:
            if (token := state.forced()) is not None:
                return draw({token: 0.0}, how, self._generated)
        return None

    def allowed(self) -> Mask:
        """What the filters allow and is not forbidden. A rule that would leave no token is passed over."""
        mask = ANY_TOKEN
        for state in self._states:
            mask = mask & state.allowed() or mask
        return mask & ~self._forbidden() or mask

    def drawable(self) -> Mask:
        """The allowed tokens, and the cues that the filters listen for."""
        cues = 0
        for state in self._states if self._redraws < MOST_REDRAWS else ():
            cues |= state.cues()
        return self.allowed() | cues & ~self._forbidden()

    def penalties(self) -> list[Penalty]:
        """The changes to the next token's logits, in order."""
        return [penalty for state in self._states if (penalty := state.penalty()) and penalty.tokens]

    def accepts(self, token: int) -> bool:
        """Whether a drawn token stands. If not, the filters have changed, and the position must be drawn again."""
        if self._redraws >= MOST_REDRAWS:
            return True
        is_accepted = allows(self.allowed(), token)
        for index, state in enumerate(self._states):
            if successor := state.review(token):
                self._states[index] = successor
                is_accepted = False
        self._redraws += not is_accepted
        return is_accepted

    def append(self, token: int) -> None:
        """Tell every filter the next token."""
        self._states = [state.append(token) or state for state in self._states]
        self._generated += 1
        self._redraws = 0

    def _forbidden(self) -> Mask:
        return _cached_mask_of(self._decoding.forbidden_after(self._generated))


def log_sum_exp(values: Collection[float]) -> float:
    """The log of the sum of the probabilities whose logs these are."""
    peak = max(values)
    return peak if peak == -math.inf else peak + math.log(sum(math.exp(value - peak) for value in values))


def normalized(logits: Mapping[int, float]) -> dict[int, float]:
    """The log-softmax of `logits`."""
    total = log_sum_exp(logits.values())
    return {token: value - total for token, value in logits.items()}


def draw(logprobs: Mapping[int, float], how: Decoding, generated: int) -> Pick:
    """Sample the token after `generated` new ones, from these alone."""
    ranked = sorted(logprobs, key=lambda token: (-logprobs[token], token))
    token = ranked[0]
    if how.temperature >= COLDEST and len(ranked) > 1:
        floored = {token: max(logprobs[token], LEAST_LOGPROB) for token in ranked[: how.top_k or None]}
        tempered = normalized({token: value / how.temperature for token, value in floored.items()})
        shares = [math.exp(value) for value in tempered.values()]
        kept = 1 + sum(before <= how.top_p for before in accumulate(shares[:-1]))
        [token] = random.Random(digest(how.key, how.position + generated)).choices(ranked[:kept], shares[:kept])
    if not how.report_top:
        return Pick(token)
    top = {token: logprobs[token] for token in ranked[: how.report_top] if logprobs[token] > -math.inf}
    return Pick(token, Logprobs(top, {token: logprobs.get(token, -math.inf) for token in how.report_named}))
