"""The filter for a choice. It scores each label whole, since the likeliest first token may start an unlikely one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rewardsteer.backends.base import Continuation
from rewardsteer.core.decoding import COLDEST
from rewardsteer.core.filter_stack import LEAST_LOGPROB, log_sum_exp
from rewardsteer.core.stops import find_stop
from rewardsteer.core.token_filter import AnswerLimits, FilterState
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context
from rewardsteer.rewards.requirements.structure.answer_filter import AnswerFilter, backend_of
from rewardsteer.tokenization.chat import EncodedPrompt


class ChoiceFilter(AnswerFilter):
    """Writes one of `labels`, drawn by the probability that the model's answer would start with it."""

    def __init__(self, labels: Sequence[str], prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> None:
        self._backend = backend_of(context)
        super().__init__(self._backend.chat, prompt)
        self._lease = context.lease
        self._max_tokens = limits.max_tokens
        self._scores: dict[Tokens, dict[Tokens, float]] = {}  # by thought, and then by a label's tokens
        possible = [label for label in labels if label.startswith(prompt.prefill)]
        whole = [label for label in possible if find_stop(label, limits.stops, len(prompt.prefill)) is None]
        admitted = list(filter(limits.admit, whole))
        self._rests = [label[len(prompt.prefill) :] for label in admitted or possible]
        if (least := min(len(self._encode(rest)) for rest in self._rests)) > limits.max_tokens:
            raise InputError(f"The shortest label has {least} tokens, and max_tokens leaves {limits.max_tokens}.")

    async def prepare(self, answer: Tokens) -> bool:
        """Score the labels, once for each thought."""
        length = self.thought_length(answer)
        if length is not None and answer[:length] not in self._scores:
            self._scores[answer[:length]] = await self._score(answer[:length])
        return length == len(answer)

    def start_answer(self, thought: Tokens, tokens: Tokens) -> FilterState:
        """A state that waits, if the labels have not been scored after this thought."""
        return _ChoiceState(self._scores.get(thought), tokens, min(self.chat.end_tokens, default=0))

    async def _score(self, thought: Tokens) -> dict[Tokens, float]:
        room = self._max_tokens - len(thought)
        rests = [rest for rest in self._rests if len(self._encode(rest)) <= room] or self._rests
        owners = self._spellings(rests, leads=("", " ", "\n\n") if thought else ("", " "))
        start = self.prompt.tokens + thought
        continuations = [Continuation(start, tokens[: self.chat.context - len(start)]) for tokens in owners]
        found = await self._backend.logprobs(continuations, self._lease, self._lease.policy)
        shares = defaultdict(list)
        for tokens, logprob in _without_longer(dict(zip(owners, map(sum, found), strict=True))).items():
            shares[self._encode(owners[tokens])].append(logprob)
        return {tokens: max(log_sum_exp(own), LEAST_LOGPROB) for tokens, own in shares.items()}

    def _spellings(self, rests: list[str], leads: tuple[str, ...]) -> dict[Tokens, str]:
        """The label that each spelling stands for. A model that would write "Yes" has chosen "yes"."""
        owners = {self._encode(rest): rest for rest in rests}
        for cased in (str, str.capitalize, str.lower) if not self.prompt.prefill else ():
            for rest in rests:
                for lead in leads:
                    owners.setdefault(self._encode(lead + cased(rest)), rest)
        return owners

    def _encode(self, text: str) -> Tokens:
        return self.chat.tokenizer.encode_continuation(text)


class _ChoiceState(FilterState):
    def __init__(self, scores: Mapping[Tokens, float] | None, tokens: Tokens, end_token: int) -> None:
        self.waits = scores is None
        self._end_token = end_token
        self._open = {(*label, end_token): score for label, score in (scores or {}).items()}
        for token in tokens:
            self.append(token)

    def logits(self, temperature: float) -> dict[int, float] | None:
        """Such that the tokens, drawn in turn, give each label its share at this temperature."""
        if self.waits:
            return None
        below = defaultdict(list)
        scale = max(temperature, COLDEST)
        for rest, score in self._open.items():
            below[rest[0]].append(score / scale)
        return {token: scale * log_sum_exp(scores) for token, scores in below.items()} or {self._end_token: 0.0}

    def append(self, token: int) -> None:
        self._open = {rest[1:]: score for rest, score in self._open.items() if rest[0] == token and rest[1:]}


def _without_longer(logprobs: dict[Tokens, float]) -> dict[Tokens, float]:
    """Takes from each spelling what belongs to the longer ones that start with it, as "no way" does with "no"."""
    taken = dict.fromkeys(logprobs, 0.0)
    own = {}
    for tokens in sorted(logprobs, key=len, reverse=True):
        own[tokens] = logprobs[tokens] + math.log(max(1 - taken[tokens], 1e-9))
        for start in (tokens[:length] for length in range(len(tokens))):
            if logprobs.get(start, -math.inf) > -math.inf:
                taken[start] += math.exp(min(own[tokens] - logprobs[start], 0))
    return own
