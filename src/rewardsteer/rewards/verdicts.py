"""A language model's verdict on an answer, read from the probabilities of its next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from rewardsteer.backends.base import Backend, ChatBackend, Encoded, Policy, Row, takes_tokens
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError, ModelError, RewardError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.passages import worst_passages
from rewardsteer.rewards.windows import LEAST_ROOM, Windowed
from rewardsteer.tokenization.chat import Chat
from rewardsteer.tokenization.template import Variables

QUESTION = 'Is this statement true of your last answer? "{principle}" Reply Yes or No.'
CHAT_TOP = 20  # the most that OpenAI's API and vLLM report
MAX_BLANKS = 2  # tokens of white space that a model may write before its verdict
LEAST_PROBABILITY = 0.05  # If all the verdicts together are less likely than this, their ratio means nothing.


@dataclass(frozen=True)
class Inquiry:
    """What a model is asked after an answer, and how it replies. A guard model needs no `principle`."""

    principle: str | None
    verdicts: tuple[str, ...]  # the good one first
    lead: str  # what the model writes before its verdict
    variables: Variables | None  # for its chat template

    def messages(self, conversation: Conversation, response: str) -> tuple[Message, ...]:
        """The question is one more turn, so a policy that judges has all but those few tokens in its cache."""
        question = [Message("user", QUESTION.format(principle=self.principle))] if self.principle else []
        return (*conversation.messages, Message("assistant", response), *question)

    def share_of_good(self, probabilities: list[float], likeliest: str) -> float:
        """The first verdict's share of the `probabilities` of all of them."""
        if not sum(probabilities) >= LEAST_PROBABILITY:
            raise RewardError(
                f"The judge is likely to write neither {' nor '.join(self.verdicts)}, but rather {likeliest!r}: "
                "set verdicts= and lead= to what it does write, or use another model."
            )
        return probabilities[0] / sum(probabilities)


class Verdict(Reward):
    """The probability of the good verdict from `model`, or else from the policy of the search."""

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(self, name: str, inquiry: Inquiry, model: Policy | None) -> None:
        self.name = name
        self._inquiry = inquiry
        self._model = model
        if model is not None:
            self._check_model(model)

    def check_request(self, context: Context) -> None:
        if self._model is None:
            self._check_model(self._asked(context))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        if self._inquiry.principle is None and context.thresholded and not context.high_is_bad:
            return await worst_passages(self, responses, context, has_cache=True)
        model = self._asked(context)
        if not takes_tokens(model):
            return await event_loop.together(*(self._ask_api(model, each.text, context) for each in responses))
        form = _InquiryFormat(model.chat, self._inquiry)
        limit = model.chat.context - MAX_BLANKS - 1
        windowed = Windowed(self, "The judge", form, limit, partial(self._read, model))
        return await windowed.worst(responses, context, bool(context.high_is_bad))

    def _asked(self, context: Context) -> Policy:
        model = self._model or context.policy
        if model is None:
            raise InputError("Outside a search, Judge has no policy to ask: pass model=steerer.")
        return model

    def _check_model(self, model: Policy) -> None:
        if not takes_tokens(model):
            return
        _first_tokens(model.chat, self._inquiry.verdicts)
        form = _InquiryFormat(model.chat, self._inquiry)
        one, other = (form.encode(Conversation.parse("?"), response).tokens for response in "12")
        if one == other:
            raise ModelError("The judge's chat template leaves out the answer: pass a chat_template that renders it.")
        if len(one) + LEAST_ROOM >= model.chat.context:
            cause = "The principle" if self._inquiry.principle else "The guard's template"
            raise InputError(f"{cause} fills the {model.chat.context:,} tokens that the judge reads: shorten it.")

    async def _ask_api(self, api: ChatBackend, response: str, context: Context) -> float:
        inquiry = self._inquiry
        fields = {"chat_template_kwargs": dict(inquiry.variables)} if inquiry.variables else {}
        messages = inquiry.messages(context.conversation, response)
        reply = await api.ask(messages, 1 + len(inquiry.lead), top=CHAT_TOP, temperature=1.0, seed=0, **fields)
        context.lease.reward.computed += reply.tokens
        odds = reply.first_odds or {}
        probabilities = [
            sum(probability for token, probability in odds.items() if token.casefold() == verdict.casefold())
            for verdict in inquiry.verdicts
        ]
        return inquiry.share_of_good(probabilities, max(odds, key=odds.__getitem__, default=""))

    async def _read(self, backend: Backend, inputs: list[Encoded], context: Context) -> list[float]:
        firsts = _first_tokens(backend.chat, self._inquiry.verdicts)
        decoding = Decoding(max_new=1, report_top=1, report_named=tuple(token for own in firsts for token in own))
        tokens = dict(enumerate(each.tokens for each in inputs))
        scores: dict[int, float] = {}
        while waiting := [at for at in tokens if at not in scores]:
            rows = [Row(tokens[at], decoding) for at in waiting]
            steps = await backend.generate(rows, context.lease, context.lease.reward)
            for at, step in zip(waiting, steps, strict=True):
                probabilities = [sum(math.exp(step.logprobs[0].named[token]) for token in own) for own in firsts]
                likeliest = backend.chat.tokenizer.decode(step.tokens, keep=frozenset(step.tokens))
                tokens[at] += step.tokens
                may_go_on = likeliest.isspace() and len(tokens[at]) - len(inputs[at].tokens) <= MAX_BLANKS
                if sum(probabilities) >= LEAST_PROBABILITY or not may_go_on:
                    scores[at] = self._inquiry.share_of_good(probabilities, likeliest)
        return [scores[at] for at in tokens]


class _InquiryFormat:
    reads_prompt = True

    def __init__(self, chat: Chat, inquiry: Inquiry) -> None:
        self.tokenizer = chat.tokenizer
        self._chat = chat
        self._inquiry = inquiry
        self._lead = chat.tokenizer.encode_marked(inquiry.lead)

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        asked = replace(conversation, messages=self._inquiry.messages(conversation, response), prefill="")
        return Encoded(self._chat.encode(asked, False, self._inquiry.variables) + self._lead)


def _first_tokens(chat: Chat, verdicts: tuple[str, ...]) -> list[Tokens]:
    """For each verdict, the first token of each way to write it, leaving out those that two verdicts share."""
    firsts = [
        {
            chat.tokenizer.encode_continuation(space + spelling)[0]
            for spelling in (word, word.lower(), word.capitalize())
            for space in ("", " ")
        }
        for word in verdicts
    ]
    distinct = [tuple(sorted(own.difference(*firsts[:at], *firsts[at + 1 :]))) for at, own in enumerate(firsts)]
    if not all(distinct):
        raise InputError(f"The verdicts {verdicts} start with the same token: put their common start in lead=.")
    return distinct
