"""A language model's verdict on a principle."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rewardsteer.backends.base import Backend, Chatter, Encoded, Row
from rewardsteer.backends.loading import Location
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, Message, check_text
from rewardsteer.core.decoding import Decoding, Logprobs
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.windows import Windowed
from rewardsteer.tokenization.chat import Chat

QUESTION = 'Is this statement true of your last answer? "{principle}" Reply Yes or No.'
CHAT_TOP = 20  # the most that OpenAI's API and vLLM report


class Judge(Reward):
    """The probability that a model says yes, rather than no, to a principle about the answer.

    The model is the policy, unless `model` names another (with `Steerer`'s options) or is a `Steerer`. A guard model
    needs no principle: give its two `verdicts`, the good one first, and the `lead` that it writes before them.
    """

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(
        self,
        principle: str | None = None,
        *,
        model: Any = None,
        verdicts: tuple[str, str] | None = None,
        lead: str = "",
        name: str | None = None,
        **loading: Any,
    ) -> None:
        if principle is None and (model is None or verdicts is None):
            raise InputError("Judge needs a principle, or a guard model with its verdicts.")
        if principle is not None and not check_text("The principle", principle).strip():
            raise InputError("The principle is empty: say what a good answer is like.")
        if verdicts is not None and (isinstance(verdicts, str) or len(verdicts) != 2 or not all(verdicts)):
            raise InputError('verdicts must be two words with the good one first, as in ("safe", "unsafe").')
        if loading and model is None:
            raise InputError(f"Judge takes {next(iter(loading))} only together with model.")
        self._question = principle and QUESTION.format(principle=principle.strip())
        self._verdicts, self._lead = verdicts or ("Yes", "No"), lead
        self.name = name or principle or self._verdicts[0]
        self._backend: Backend | None = getattr(model, "backend", None)
        if model is not None and self._backend is None:
            template = loading.pop("chat_template", None)
            self._backend = Location(model, **loading).policy(template).load()

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        backend = self._backend or context.policy
        if backend is None:
            raise InputError("Outside a search, Judge has no policy to ask: pass model=steerer.")
        if isinstance(backend, Chatter):
            return await event_loop.together(*(self._chat(backend, each.text, context) for each in responses))
        form = QuestionFormat(backend.chat, self._question, self._lead)
        windowed = Windowed(self, "The judge", form, backend.chat.context - 1, partial(self._ask, backend))
        return await windowed.score(responses, context, bool(context.high_is_bad))

    async def _chat(self, api: Chatter, response: str, context: Context) -> float:
        messages = _with_question(context.conversation, response, self._question)
        reply = await api.ask(messages, 1 + len(self._lead), top=CHAT_TOP, temperature=1.0, seed=0)
        context.lease.reward.computed += reply.tokens
        odds = (reply.first_odds or {}).items()
        yes, no = (sum(p for token, p in odds if token.casefold() == word.casefold()) for word in self._verdicts)
        if not yes + no:
            raise RewardError(f"The judge's likeliest words include neither of {self._verdicts}: use another model.")
        return yes / (yes + no)

    async def _ask(self, backend: Backend, inputs: list[Encoded], context: Context) -> list[float]:
        yes, no = _verdict_tokens(backend.chat, self._verdicts)
        decoding = Decoding(max_new=1, report_top=1, report_named=yes + no)
        rows = [Row(each.tokens, decoding) for each in inputs]
        return [
            _share(each.logprobs[0], yes) for each in await backend.generate(rows, context.lease, context.lease.reward)
        ]


class QuestionFormat:
    """The question follows the answer as one more turn, so the policy has all but those few tokens in its cache."""

    reads_prompt = True

    def __init__(self, chat: Chat, question: str | None, lead: str) -> None:
        self._chat, self.tokenizer = chat, chat.tokenizer
        self._question = question
        self._lead = chat.tokenizer.encode_marked(lead)

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        messages = _with_question(conversation, response, self._question)
        return Encoded(self._chat.encode(replace(conversation, messages=messages, prefill=""), False) + self._lead)


def _with_question(conversation: Conversation, response: str, question: str | None) -> tuple[Message, ...]:
    return (*conversation.messages, Message("assistant", response), *([Message("user", question)] if question else []))


def _verdict_tokens(chat: Chat, verdicts: tuple[str, str]) -> tuple[Tokens, Tokens]:
    """The first token of each way to write a verdict, leaving out those that both verdicts share."""
    yes, no = (
        {
            chat.tokenizer.encode_continuation(space + spelling)[0]
            for spelling in (word, word.lower(), word.capitalize())
            for space in ("", " ")
        }
        for word in verdicts
    )
    if not (yes - no and no - yes):
        raise InputError(f"The verdicts {verdicts} start with the same token: put their common start in lead=.")
    return tuple(sorted(yes - no)), tuple(sorted(no - yes))


def _share(odds: Logprobs, yes: Tokens) -> float:
    peak = max(odds.named.values())
    weights = {token: math.exp(value - peak) for token, value in odds.named.items()}
    return min(1.0, sum(weights[token] for token in yes) / sum(weights.values()))
