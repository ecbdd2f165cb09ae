"""Turns bodies into requests under the operator's rules. It knows nothing of HTTP."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS, split_words
from rewardsteer.config.steer_spec import Defaults, SteerSpec
from rewardsteer.core.conversation import Prompt, check_text
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.errors import InputError, check_integer
from rewardsteer.request.options import MAX_SEED, nth_seed, random_seed
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Context, Response
from rewardsteer.server.patterns import ClientRegex
from rewardsteer.server.protocol import ChatBody, ChatMessage, CompletionBody, Generation, ScoreBody
from rewardsteer.server.rules import Rules
from rewardsteer.steerer import Steerer

MAX_PATTERNS = 4


class UnknownModelError(InputError):
    pass


class Service:
    def __init__(self, steerer: Steerer, name: str, defaults: Defaults, rules: Rules) -> None:
        self.steerer, self.name, self.defaults, self.rules = steerer, name, defaults, rules
        self.usual_method = Request.parse("?", defaults.options()).method if rules.is_set else defaults.steer.method

    def requests(self, body: ChatBody | CompletionBody) -> list[Request]:
        """One for each choice."""
        prompts = self._prompts(body)
        count, limits = len(prompts) * (body.n or 1), self.rules.limits
        _at_most("choices", count, min(limits.choices, limits.queue))
        options = self._options(body) | self._sampling(body)
        check_integer("seed", body.seed or 0, -(2**63), MAX_SEED)  # OpenAI's may be negative.
        seed = next(each for each in (body.seed, options.get("seed"), random_seed()) if each is not None)
        parsed = [self._request(prompt, options, isinstance(body, CompletionBody), count) for prompt in prompts]
        return [replace(each, seed=nth_seed(seed, index)) for each in parsed for index in range(body.n or 1)]

    def wants_trace(self, body: Generation) -> bool:
        wanted = bool((body.steer or {}).get("trace"))
        self.rules.demand("trace", wanted)
        return wanted

    def scoring_request(self, body: ScoreBody) -> Request:
        if (body.prompt is None) == (body.messages is None):
            raise InputError("Give either prompt or messages.")
        _at_most("responses", len(body.responses), self.rules.limits.responses)
        for text in body.responses:
            check_text("A response", text)
        prompt = self._chat(body.messages) if body.messages is not None else body.prompt or ""
        request = Request.parse(prompt, self._options(body) | {"method": "sample"})
        if request.reward is None and not request.requirements:
            raise InputError("There is nothing to score with: give steer.weights, with the names that /v1/steer lists.")
        return request

    async def score(self, request: Request, texts: Sequence[str]) -> list[dict[str, Any]]:
        responses = [Response(request.conversation.prefill + text) for text in texts]
        with CacheLease() as lease:
            context = Context(request.conversation, lease, self.steerer.backend, high_is_bad=False)
            scored = await request.explain(responses, context)
            await request.requirements.shortfalls(responses, context)  # in one batch; what follows finds them known
            unmet = [await request.requirements.unmet(each.text, context) for each in responses]
        rows = enumerate(zip(scored, unmet, strict=True))
        return [
            {"index": i, "reward": total, "rewards": own, "satisfied": not bad, "unmet": bad}
            for i, ((total, own), bad) in rows
        ]

    def _prompts(self, body: ChatBody | CompletionBody) -> list[Prompt]:
        if isinstance(body, ChatBody):
            return [self._chat(body.messages)]
        if not body.prompt:
            raise InputError("The prompt is empty: give the model something to answer.")
        return [body.prompt] if isinstance(body.prompt, str) else list(body.prompt)

    def _chat(self, messages: Sequence[ChatMessage]) -> Prompt:
        return [{"role": "system" if m.role == "developer" else m.role, "content": m.text} for m in messages]

    def _options(self, body: Generation | ScoreBody) -> dict[str, Any]:
        if body.model not in (None, self.name):
            raise UnknownModelError(f"The model {body.model!r:.80} is not served here: use {self.name!r}.")
        given = {key: value for key, value in (body.steer or {}).items() if key != "trace"}
        for key, most in (
            ("keywords", self.rules.limits.phrases),
            ("ban", self.rules.limits.phrases),
            ("regex", MAX_PATTERNS),
        ):
            value = given.get(key)
            listed = split_words(value) if isinstance(value, str) and key != "regex" else value
            _at_most(f"items in {key}", len(listed) if isinstance(listed, list) else 0, most)
        asked = SteerSpec.parse(
            given, kinds=REQUIREMENT_KINDS | {"regex": REQUIREMENT_KINDS["regex"]._replace(build=ClientRegex)}
        )
        self.rules.check(asked, self.usual_method)
        # The operator's method stays, even where the client's additions would make another the default.
        return self.defaults.options(asked.added_to(replace(self.defaults.steer, method=self.usual_method)))

    def _sampling(self, body: Generation) -> dict[str, Any]:
        given = {each.name: getattr(body, each.name, None) for each in fields(SamplingParams)}
        if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
            given["max_tokens"] = body.max_completion_tokens
        usual = self.defaults.sampling.get("max_tokens", min(SamplingParams.max_tokens, self.rules.limits.max_tokens))
        return {"max_tokens": usual} | {name: value for name, value in given.items() if value is not None}

    def _request(self, prompt: Prompt, options: Mapping[str, Any], completion: bool, choices: int) -> Request:
        system, limits = options.get("system"), self.rules.limits
        if system and not isinstance(prompt, str) and prompt and prompt[0]["role"] == "system":
            system, prompt = f"{system}\n\n{prompt[0]['content']}", prompt[1:]
        request = Request.parse(prompt, {**options, "system": system})
        self.rules.demand("prefill", bool(request.conversation.prefill))
        if completion and self.rules.opened.prefill:  # Raw text to continue is a pre-filled answer by another name.
            request = replace(request, conversation=replace(request.conversation, raw=True))
        rows, tries = request.method.size()
        _at_most("max_tokens", request.sampling.max_tokens, limits.max_tokens)
        _at_most("beams or candidates", rows, limits.beams)
        _at_most(
            "tokens of search (n x max_tokens x the method's size)",
            choices * tries * request.sampling.max_tokens,
            limits.search_tokens,
        )
        opening = self.steerer.backend.chat.open(request.conversation, request.sampling.thinking)
        _at_most("prompt tokens", len(opening.tokens), limits.prompt_tokens)
        # The template may have trimmed it, and replies must leave out just what the answer starts with.
        return replace(request, conversation=replace(request.conversation, prefill=opening.prefill))


def _at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"This server's limit on {what} is {limit:,}, and the request has {count:,}: ask for less.")
