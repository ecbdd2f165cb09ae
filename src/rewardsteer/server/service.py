"""Turns bodies into requests under the operator's rules. It knows nothing of HTTP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from rewardsteer.backends.base import takes_tokens, token_backend
from rewardsteer.config.defaults import Defaults
from rewardsteer.config.requirement_kinds import Form, keys_in_form
from rewardsteer.config.steer_spec import SteerSpec, read_steer
from rewardsteer.core.conversation import Prompt
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.tools import ToolUse
from rewardsteer.errors import InputError, check_integer
from rewardsteer.request.options import MAX_SEED, CheckedOptions, nth_seed
from rewardsteer.request.request import Request
from rewardsteer.server.client_requirements import CLIENT_KINDS, MAX_PATTERNS, check_client_schema
from rewardsteer.server.protocol import ChatBody, CompletionBody, Effort, Generation, ScoreBody
from rewardsteer.server.rules import EVERYTHING, Rules
from rewardsteer.steerer import Steerer

# Any other variable may be text that the template writes into the prompt, anywhere in it.
THINKING_VARIABLES = {"enable_thinking": (True, False), "thinking": (True, False), "reasoning_effort": get_args(Effort)}


class UnknownModelError(InputError):
    """A client named a model other than the one that is served."""


class Service:
    """One model with the operator's defaults and rules."""

    def __init__(self, steerer: Steerer, name: str, defaults: Defaults, rules: Rules) -> None:
        self.steerer = steerer
        self.name = name
        self.rules = rules
        self.defaults = defaults
        self.usual = defaults.steer  # how a request is steered if it asks for nothing
        if defaults.steer.has_rewards or defaults.steer.has_requirements:
            self.usual = replace(defaults.steer, method=CheckedOptions.parse(defaults.options()).method)
        else:  # There is nothing to protect.
            self.rules = replace(rules, opened=EVERYTHING)

    @property
    def max_tokens(self) -> int:
        """The token limit of a request that gives none."""
        usual = min(SamplingParams.max_tokens, self.rules.limits.max_tokens)
        return int(self.defaults.sampling.get("max_tokens", usual))

    def check_model(self, name: str | None) -> None:
        """Refuse the name of any other model."""
        if name not in (None, self.name):
            raise UnknownModelError(f"The model {name!r:.80} is not served here: use {self.name!r}.")

    def requests(self, body: ChatBody | CompletionBody) -> list[Request]:
        """One request for each choice."""
        is_chat = isinstance(body, ChatBody)
        prompts: list[Any] = [[message.plain() for message in body.messages]] if is_chat else body.prompts()
        choices = len(prompts) * body.n
        _at_most("choices", choices, min(self.rules.limits.choices, self.rules.limits.queue))
        options = self._steering(body.model, body.steering()) | self._own_options(body)
        texts = prompts if is_chat else [self._text_of(prompt) for prompt in prompts]
        requests = [self._generation(prompt, options, not is_chat, choices) for prompt in texts]
        return [replace(each, seed=nth_seed(requests[0].seed, index)) for each in requests for index in range(body.n)]

    def wants_trace(self, body: Generation) -> bool:
        """Whether the client asks for the search, provided that it may."""
        wanted = bool(body.steer.get("trace"))
        self.rules.demand("trace", wanted)
        return wanted

    def scoring_request(self, body: ScoreBody) -> Request:
        """The request whose rewards and requirements score the body's responses."""
        if (body.prompt is None) == (body.messages is None):
            raise InputError("Give either prompt or messages.")
        _at_most("responses", len(body.responses), self.rules.limits.responses)
        prompt = [message.plain() for message in body.messages or []] if body.prompt is None else body.prompt
        request = _parse(prompt, self._steering(body.model, body.steer) | {"method": "sample"})
        if request.reward is None and not request.requirements:
            raise InputError("There is nothing to score with: give steer.weights, with the names that /v1/steer lists.")
        if takes_tokens(backend := self.steerer.backend):
            tokens = backend.chat.encode(request.conversation, None)
            _at_most("prompt tokens", len(tokens), self.rules.limits.prompt_tokens)
        return request

    def _steering(self, model: str | None, steer: Mapping[str, Any]) -> dict[str, Any]:
        self.check_model(model)
        given = read_steer({key: value for key, value in steer.items() if key != "trace"})
        self.rules.demand("requirements", any(key in given for key in CLIENT_KINDS), "them and response_format")
        for key in keys_in_form(Form.PHRASES, Form.LABELS):
            _at_most(f"items in {key}", len(given.get(key, [])), self.rules.limits.phrases)
        for key in keys_in_form(Form.PATTERNS):
            _at_most(f"items in {key}", len(given.get(key, [])), MAX_PATTERNS)
        asked = SteerSpec.parse(given, kinds=CLIENT_KINDS)
        self.rules.check(asked, self.usual)
        return self.defaults.options(asked.added_to(self.defaults.steer))

    def _own_options(self, body: Generation) -> dict[str, Any]:
        given: dict[str, Any] = {"max_tokens": self.max_tokens} | body.options()
        if body.seed is not None:
            check_integer("seed", body.seed, -(2**63), MAX_SEED)  # OpenAI's may be negative.
            given["seed"] = nth_seed(body.seed, 0)
        if variables := given.pop("chat_template_kwargs", None):
            is_free = any(value not in THINKING_VARIABLES.get(name, ()) for name, value in variables.items())
            self.rules.demand("prefill", is_free, "those chat_template_kwargs")
            given["chat_template_kwargs"] = self.defaults.sampling.get("chat_template_kwargs", {}) | variables
        return given

    def _text_of(self, prompt: str | Sequence[int]) -> str:
        """Rewards read text, so token ids are taken only if their text gives the model the same ids again."""
        if isinstance(prompt, str):
            return prompt
        tokenizer = token_backend(self.steerer.backend, "read token ids").chat.tokenizer
        _at_most("prompt tokens", len(prompt), self.rules.limits.prompt_tokens)
        text = tokenizer.decode(tuple(prompt))
        if prompt and tokenizer.encode_plain(text)[0][-len(prompt) :] != tuple(prompt):
            raise InputError("These token ids spell no plain text for this model: send the text, or chat messages.")
        return text

    def _generation(self, prompt: Prompt, options: Mapping[str, Any], is_completion: bool, choices: int) -> Request:
        request = _parse(prompt, options)
        conversation = request.conversation
        self.rules.demand("prefill", bool(conversation.prefill))
        self._check_tools(conversation.for_policy.tool_use)
        self._check_size(request, choices)
        if is_completion and self.rules.opened.prefill:  # Raw text to continue is a pre-filled answer by another name.
            conversation = replace(conversation, raw=True)
        if takes_tokens(backend := self.steerer.backend):
            sampling = request.sampling
            encoded = backend.chat.open(conversation.for_policy, sampling.thinking, sampling.chat_template_kwargs)
            _at_most("prompt tokens", len(encoded.tokens), self.rules.limits.prompt_tokens)
            # The template may have trimmed it, and replies must leave out just what the answer starts with.
            conversation = replace(conversation, prefill=encoded.prefill)
        return replace(request, conversation=conversation)

    def _check_tools(self, tool_use: ToolUse) -> None:
        """A call that must be made dictates the answer, as a schema does."""
        self.rules.demand("requirements", tool_use.is_required, "that tool_choice")
        for tool in tool_use.tools:
            check_client_schema(tool.source)

    def _check_size(self, request: Request, choices: int) -> None:
        limits = self.rules.limits
        rows, tries = request.method.search_size()
        _at_most("max_tokens", request.sampling.max_tokens, limits.max_tokens)
        _at_most("beams or candidates", rows, limits.beams)
        searched = choices * tries * request.sampling.max_tokens
        _at_most("tokens of search (n x max_tokens x the method's size)", searched, limits.search_tokens)


def _parse(prompt: Prompt, options: Mapping[str, Any]) -> Request:
    """The operator's system message goes before the client's."""
    system = options.get("system")
    if system is not None and not isinstance(prompt, str) and prompt and prompt[0]["role"] == "system":
        return Request.parse(prompt[1:], {**options, "system": f"{system}\n\n{prompt[0]['content']}"})
    return Request.parse(prompt, options)


def _at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"This server's limit on {what} is {limit:,}, and the request has {count:,}: ask for less.")
