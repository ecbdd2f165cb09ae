"""How likely a language model finds an answer."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rewardsteer.backends.base import Backend, Continuation, Encoded, Policy, token_backend
from rewardsteer.backends.loading import Location
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.windows import Windowed
from rewardsteer.tokenization.chat import Chat


class Likelihood(Reward):
    """The mean log-probability of the answer's tokens, given the user's conversation.

    The model is the policy, unless `model` names another (with `Steerer`'s options) or is a `Steerer`.
    """

    bounds = (-math.inf, 0.0)
    reads_finished = False

    def __init__(self, model: Any = None, *, name: str = "likelihood", **loading: Any) -> None:
        self.name = name
        self._model: Policy | None = getattr(model, "backend", None)
        if model is not None and self._model is None:
            template = loading.pop("chat_template", None)
            self._model = Location(model, **loading).policy(template).load()
        elif loading:
            raise InputError(f"Likelihood takes {next(iter(loading))} only together with a model to load.")

    def check_request(self, context: Context) -> None:
        self._backend(context)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        backend = self._backend(context)
        chat = backend.chat
        windowed = Windowed(self, self.name, _AnswerFormat(chat), chat.context, partial(_mean_logprobs, backend))
        return await windowed.mean(responses, context)

    def _backend(self, context: Context) -> Backend:
        model = self._model or context.policy
        if model is None:
            raise InputError("Outside a search, Likelihood has no policy to ask: pass model=steerer.")
        return token_backend(model, "read log-probabilities")


class _AnswerFormat:
    """The prompt as token type 0, and the answer as type 1."""

    reads_prompt = True

    def __init__(self, chat: Chat) -> None:
        self.tokenizer = chat.tokenizer
        self._chat = chat

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        prompt = self._chat.encode(replace(conversation, prefill=""), False)
        answer = self._answer(conversation, prompt, response)
        return Encoded(prompt + answer, (0,) * len(prompt) + (1,) * len(answer))

    def _answer(self, conversation: Conversation, prompt: Tokens, response: str) -> Tokens:
        """The template knows how an answer begins, with a space or without. An empty one is an ending at once."""
        if response.strip() and self._chat.has_template and not conversation.raw:
            whole = self._chat.encode(replace(conversation, prefill=response), False)
            if whole[: len(prompt)] == prompt and len(whole) > len(prompt):
                return whole[len(prompt) :]
        return self.tokenizer.encode_continuation(response) or (min(self._chat.end_tokens, default=0),)


async def _mean_logprobs(backend: Backend, inputs: list[Encoded], context: Context) -> list[float]:
    starts = [(types or ()).count(0) for _, types in inputs]
    continuations = [Continuation(tokens[:at], tokens[at:]) for (tokens, _), at in zip(inputs, starts, strict=True)]
    logprobs = await backend.logprobs(continuations, context.lease, context.lease.reward)
    return [min(0.0, statistics.fmean(own)) for own in logprobs]
