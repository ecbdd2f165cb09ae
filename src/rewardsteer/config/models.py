"""Which models run, and where. Finding a model checks it without reading weights, and calling the result loads it."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from rewardsteer.backends.loading import Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.config.reward_spec import RewardSpec
from rewardsteer.core.settings import Help, settings_in
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.formats import check_format
from rewardsteer.rewards.model import RewardModel, label_index
from rewardsteer.steerer import Steerer, limit_cache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OPENAI = "https://api.openai.com/v1"

progress = logging.getLogger("rewardsteer.progress")  # The command line shows its INFO lines.


@dataclass(frozen=True)
class ModelSettings:
    """The policy, the judge, and how reward models run. From Python, either of the first two may be a `Steerer`."""

    model: Annotated[object, Help("ID", f"hub id or folder (default: {DEFAULT_MODEL})")] = DEFAULT_MODEL
    base_url: Annotated[str | None, Help("URL", "a vLLM, SGLang, llama.cpp or chat server that runs --model")] = None
    chat_template: Annotated[str | None, Help("JINJA", "for a model that has none")] = None
    quantize: Annotated[str | None, Help("int8|int4", "run --model on integer weights, on a CPU")] = None
    cache_gb: Annotated[float | None, Help("GB", "memory for keys and values on --device")] = None
    judge_model: Annotated[object, Help("ID", "who judges the principles (default: --model)")] = None
    judge_url: Annotated[str | None, Help("URL", "a server that runs --judge-model")] = None
    reward_format: Annotated[str | None, Help("FORMAT", "chat, pair, response or a text with {response}")] = None
    reward_device: Annotated[str | None, Help("DEVICE", "where reward models run (default: --device)")] = None
    reward_quantize: Annotated[str | None, Help("int8|int4", "run reward models on integer weights")] = None
    reward_url: Annotated[tuple[str, ...], Help("[ID=]URL", "a server that runs a reward model")] = ()
    device: Annotated[str | None, Help("DEVICE", "cpu, cuda, cuda:1 or mps (default: the best there is)")] = None
    dtype: Annotated[str | None, Help("DTYPE", "float32, bfloat16 or float16 (default: the device's fastest)")] = None
    trust_remote_code: Annotated[bool, Help("", "run code that the models ship")] = False
    timeout: Annotated[float, Help("SECONDS", "for each call to a server (default: 600)")] = Endpoint.timeout
    max_requests: Annotated[int | None, Help("N", "calls in flight to each server")] = None

    def __post_init__(self) -> None:
        check_format(self.reward_format)
        for name in ("model", "judge_model"):
            if not isinstance(getattr(self, name), str | os.PathLike | Steerer | None):
                raise InputError(f"{name} must be a hub id or a folder, or from Python a Steerer.")
        if self.judge_url and not self.judge_model:
            raise InputError("--judge-url needs --judge-model: name the model that the server runs.")

    def endpoint(self, url: str, role: str) -> Endpoint:
        """A server, with its key from the environment. Each role has its own variable, so none gets another's key."""
        is_openai = urlsplit(Endpoint(url).url)[:2] == urlsplit(OPENAI)[:2]
        key = os.environ.get(f"REWARDSTEER_{role}_KEY") or (os.environ.get("OPENAI_API_KEY") if is_openai else None)
        return Endpoint(url, key, self.timeout, max_requests=self.max_requests)

    def find_policy(self, request: Request | None = None) -> Callable[[], Steerer]:
        """Check the policy, and that the prompt of `request` fits it."""
        location = self._location(self.model, self.base_url, "POLICY", self.quantize)
        load = _find_language_model(location, self.chat_template, request)
        if self.cache_gb is not None:
            limit_cache(self.cache_gb, self.device)
        return load

    def find_judge(self) -> Callable[[], Steerer | None]:
        """Check the judge's model, if one is named."""
        if self.judge_model is None:
            return lambda: None
        return _find_language_model(self._location(self.judge_model, self.judge_url, "JUDGE"))

    def find_reward(self, spec: RewardSpec, url: str | None = None) -> Callable[[], Reward]:
        """Check one reward's model and label. `url` is its server, unless `spec` has one."""
        if (own := spec.own) is not None:
            return lambda: own
        hide_loading_bars()
        option = spec.options.get
        check_format(form := option("format", self.reward_format))
        url = option("base_url", url)
        location = replace(
            self._location(spec.model, url, "REWARD", option("quantize", None if url else self.reward_quantize)),
            device=option("device", self.reward_device or self.device),
            dtype=option("dtype", self.dtype),
        )
        found = location.reward()
        label_index(found.checkpoint.name, found.checkpoint.labels, spec.label)

        def load() -> Reward:
            _announce(location)
            return RewardModel(found, spec.label, format=form, chat_template=option("chat_template"), name=spec.alias)

        return load

    def reward_urls(self, specs: Iterable[RewardSpec]) -> dict[str, str]:
        """The server of each reward model that has one."""
        models = [spec.model for spec in specs if spec.own is None]
        urls = {}
        for text in self.reward_url:
            model, _, url = ("", "", text) if text.startswith(("http://", "https://")) else text.partition("=")
            if model not in models and (model or len(set(models)) != 1):
                raise InputError(f"Write --reward-url ID=URL, where ID is one of: {', '.join(models) or 'none'}.")
            urls[model or models[0]] = url
        return urls

    def _location(self, model: object, url: str | None, role: str, quantize: str | None = None) -> Location:
        server = self.endpoint(url, role) if url else None
        return Location(model, None, self.device, self.dtype, self.trust_remote_code, server, quantize)


MODEL_SETTINGS = settings_in(ModelSettings)


def same_model(name: str, others: Sequence[str]) -> bool:
    """Whether `name` is among `others`, by its last part, since a server may list a model without its owner."""
    return Path(name).name.casefold() in [Path(other).name.casefold() for other in others]


def hide_loading_bars() -> None:
    """Hide the progress bars of transformers. The hub's stay, since they show a download that can take minutes."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()


def _find_language_model(
    location: Location, template: str | None = None, request: Request | None = None
) -> Callable[[], Steerer]:
    if isinstance(loaded := location.model, Steerer):
        return lambda: loaded
    hide_loading_bars()
    found = location.policy(template)
    if request and found.chat:
        found.chat.open(request.conversation, request.sampling.thinking, request.sampling.chat_template_kwargs)

    def load() -> Steerer:
        _announce(location)
        return Steerer.on(found.load())

    return load


def _announce(location: Location) -> None:
    if location.base_url is None:
        progress.info("Loading %s", location.model)
    else:
        progress.info("Using %s at %s", location.model, Endpoint.of(location.base_url).url)
