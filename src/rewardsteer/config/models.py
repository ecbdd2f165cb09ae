"""Which models run, and where. Finding a model checks it without reading weights, and calling the result loads it."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from rewardsteer.backends.loading import Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.config.reward_spec import RewardSpec
from rewardsteer.core.settings import Help, settings_in
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request
from rewardsteer.rewards import entailment
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.entailment import DefaultNliModel, NliModel
from rewardsteer.rewards.formats import check_format
from rewardsteer.rewards.grounded import Grounded
from rewardsteer.rewards.judge import POLICY, Judge, find_judge
from rewardsteer.rewards.likelihood import Likelihood
from rewardsteer.rewards.model import RewardModel, label_index
from rewardsteer.steerer import Steerer, limit_cache

T = TypeVar("T")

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
    judge_model: Annotated[object, Help("ID", "an NLI or language model that judges principles, or 'policy'")] = None
    judge_url: Annotated[str | None, Help("URL", "a server that runs --judge-model")] = None
    reward_format: Annotated[str | None, Help("FORMAT", "chat, pair, response or a text with {response}")] = None
    reward_system: Annotated[bool | None, Help("", "show reward models the system message (default: yes)")] = None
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
        if self.judge_url and self.judge_model in (None, POLICY):
            raise InputError("--judge-url needs --judge-model: name the model that the server runs.")

    def endpoint(self, url: str, role: str) -> Endpoint:
        """A server, with its key from the environment. Each role has its own variable, so none gets another's key."""
        is_openai = urlsplit(Endpoint(url).url)[:2] == urlsplit(OPENAI)[:2]
        key = os.environ.get(f"REWARDSTEER_{role}_KEY") or (os.environ.get("OPENAI_API_KEY") if is_openai else None)
        return Endpoint(url, key, self.timeout, max_requests=self.max_requests)

    @property
    def judge_name(self) -> str:
        """The model that judges principles."""
        return str(self.model if self.judge_model == POLICY else self.judge_model or entailment.DEFAULT_NLI_MODEL)

    def find_policy(self, request: Request | None = None) -> Callable[[], Steerer]:
        """Check the policy, and that the prompt of `request` fits it."""
        if self.cache_gb is not None:
            limit_cache(self.cache_gb, self.device)
        if isinstance(loaded := self.model, Steerer):
            return lambda: loaded
        location = self._location(self.model, self.base_url, "POLICY", self.quantize)
        found = location.policy(self.chat_template)
        if request and found.chat:
            found.chat.open(request.conversation, request.sampling.thinking, request.sampling.chat_template_kwargs)
        return _announced(location, lambda: Steerer.on(found.load(), str(self.model)))

    def find_judge(self, is_needed: bool = True) -> Callable[[], object]:
        """Check the judge's model. The default one loads at once if it `is_needed`, and else when it is first used."""
        if self.judge_model == POLICY or isinstance(self.judge_model, Steerer):
            return lambda: self.judge_model
        if self.judge_model is None:
            default = self._default_nli_model
            return _announced(Location(self.judge_name), default.load) if is_needed else lambda: default
        location = self._location(self.judge_model, self.judge_url, "JUDGE")
        return _announced(location, find_judge(location))

    def find_reward(
        self, spec: RewardSpec, url: str | None = None, load_judge: Callable[[], object] | None = None
    ) -> Callable[[], Reward]:
        """Check one reward's model. `url` is its server, unless `spec` has one. Rewards share `load_judge`."""
        if (own := spec.own) is not None:
            return lambda: own
        if spec.kind in ("principle", "grounded"):
            load = load_judge or self.find_judge()
            return lambda: self._judged(spec, load())
        if spec.kind == "likelihood" and spec.model == POLICY:
            return lambda: Likelihood(name=spec.name)
        location = self._reward_location(spec, url)
        find = {"model": self._find_reward_model, "likelihood": _find_likelihood, "guard": _find_guard}[spec.kind]
        return _announced(location, find(spec, location))

    def reward_urls(self, specs: Iterable[RewardSpec]) -> dict[str, str]:
        """The server of each reward model that has one."""
        models = [spec.model for spec in specs if spec.kind == "model"]
        urls = {}
        for text in self.reward_url:
            model, _, url = ("", "", text) if text.startswith(("http://", "https://")) else text.partition("=")
            if model not in models and (model or len(set(models)) != 1):
                raise InputError(f"Write --reward-url ID=URL, where ID is one of: {', '.join(models) or 'none'}.")
            urls[model or models[0]] = url
        return urls

    @property
    def _default_nli_model(self) -> DefaultNliModel:
        return DefaultNliModel(self.reward_device or self.device, self.dtype, self.reward_quantize)

    def _location(self, model: object, url: str | None, role: str, quantize: str | None = None) -> Location:
        server = self.endpoint(url, role) if url else None
        return Location(model, None, self.device, self.dtype, self.trust_remote_code, server, quantize)

    def _reward_location(self, spec: RewardSpec, url: str | None) -> Location:
        option = spec.options.get
        url = option("base_url", url)
        location = self._location(spec.model, url, "REWARD", option("quantize", None if url else self.reward_quantize))
        device = option("device", self.reward_device or self.device)
        return replace(location, device=device, dtype=option("dtype", self.dtype))

    def _find_reward_model(self, spec: RewardSpec, location: Location) -> Callable[[], Reward]:
        option = spec.options.get
        check_format(form := option("format", self.reward_format))
        found = location.reward()
        label_index(found.checkpoint.name, found.checkpoint.labels, spec.label)
        return lambda: RewardModel(
            found,
            spec.label,
            logit=option("logit", False),
            format=form,
            keep_system=option("keep_system", self.reward_system is not False),
            chat_template=option("chat_template"),
            name=spec.alias,
        )

    def _judged(self, spec: RewardSpec, judge: object) -> Reward:
        if spec.kind == "principle":
            return Judge(spec.options["principle"], model=judge, name=spec.name)
        model = judge if isinstance(judge, NliModel) else self._default_nli_model
        return Grounded(spec.options["grounded"] or None, model=model, name=spec.name)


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


def _find_likelihood(spec: RewardSpec, location: Location) -> Callable[[], Reward]:
    found = location.policy(spec.options.get("chat_template"))
    return lambda: Likelihood(Steerer.on(found.load()), name=spec.name)


def _find_guard(spec: RewardSpec, location: Location) -> Callable[[], Reward]:
    load = find_judge(location, spec.options.get("chat_template"))
    inquiry = {key: spec.options[key] for key in ("verdicts", "lead", "template_variables") if key in spec.options}
    return lambda: Judge(model=load(), name=spec.name, **inquiry)


def _announced(location: Location, load: Callable[[], T]) -> Callable[[], T]:
    def announce_and_load() -> T:
        hide_loading_bars()
        if location.base_url is None:
            progress.info("Loading %s", location.model)
        else:
            progress.info("Using %s at %s", location.model, Endpoint.of(location.base_url).url)
        return load()

    return announce_and_load
