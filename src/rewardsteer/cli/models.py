"""The options that name models, and the loading of them. Every model is checked before any weights are read."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rewardsteer.backends.loading import Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.cli import servers
from rewardsteer.cli.console import say
from rewardsteer.cli.specs import RewardSpec
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.formats import check_format
from rewardsteer.rewards.model import RewardModel, label_index
from rewardsteer.steerer import Steerer, limit_cache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: the best there is)")
    parser.add_argument("--dtype", help="float32, bfloat16 or float16 (default: the device's fastest)")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID", help=f"hub id or folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--base-url", metavar="URL", help="a vLLM, SGLang, llama.cpp or chat server that runs --model")
    parser.add_argument("--chat-template", metavar="JINJA", help="for a model that has none")
    parser.add_argument("--reward-device", metavar="DEVICE", help="where reward models run (default: --device)")
    parser.add_argument("--cache-gb", type=float, metavar="GB", help="memory for keys and values on --device")


def add_reward_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        action="append",
        default=[],
        metavar="ID[:LABEL][=WEIGHT]",
        help="a reward model, a classifier's label, or your own module:Name; repeat it for a weighted sum",
    )
    parser.add_argument("--reward-format", metavar="FORMAT", help="chat, pair, response or a text with {response}")
    servers.add_arguments(parser)
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that the models ship")
    add_device_arguments(parser)


def policy_name(arguments: argparse.Namespace) -> str:
    return DEFAULT_MODEL if arguments.model is None else str(arguments.model)


def find_policy(arguments: argparse.Namespace, request: Request | None = None) -> Callable[[], Steerer]:
    if arguments.base_url and arguments.model is None:
        raise InputError(
            "--base-url needs --model: the hub id or folder of what the server runs, or a chat API's name."
        )
    server = servers.endpoint(arguments, arguments.base_url, "POLICY")
    load = find_model(arguments, policy_name(arguments), server, arguments.chat_template, request)
    if arguments.cache_gb is not None:
        limit_cache(arguments.cache_gb, arguments.device)
    return load


def find_model(
    arguments: argparse.Namespace,
    model: str,
    server: Endpoint | None,
    template: str | None = None,
    request: Request | None = None,
) -> Callable[[], Steerer]:
    """Check a language model, and that the request fits it. Calling the result loads it."""
    hide_loading_bars()
    found = Location(model, None, arguments.device, arguments.dtype, arguments.trust_remote_code, server).policy(
        template
    )
    if request:
        found.chat.open(request.conversation, request.sampling.thinking)

    def load() -> Steerer:
        say(_loading(model, server))
        return Steerer.on(found.load())

    return load


def weights_of(specs: Sequence[RewardSpec]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for spec in specs:
        weights[spec.name] = weights.get(spec.name, 0) + (1 if spec.weight is None else spec.weight)
    return weights


def same_model(name: str, others: Sequence[str]) -> bool:
    """By the last part of the name, since a server may list a model without its owner."""
    return Path(name).name.casefold() in [Path(other).name.casefold() for other in others]


def find_rewards(arguments: argparse.Namespace, specs: Mapping[str, RewardSpec]) -> Callable[[], dict[str, Reward]]:
    urls = servers.reward_urls(arguments.reward_url, specs)
    loaders = {name: find_reward(arguments, spec, urls.get(spec.model)) for name, spec in specs.items()}
    return lambda: {name: load() for name, load in loaders.items()}


def find_reward(arguments: argparse.Namespace, spec: RewardSpec, url: str | None) -> Callable[[], Reward]:
    if (own := spec.own) is not None:
        return lambda: own
    hide_loading_bars()
    option, usual_device = spec.options.get, getattr(arguments, "reward_device", None) or arguments.device
    check_format(form := option("format", arguments.reward_format))
    server = servers.endpoint(arguments, option("base_url", url), "REWARD")
    device, dtype = option("device", usual_device), option("dtype", arguments.dtype)
    found = Location(spec.model, None, device, dtype, arguments.trust_remote_code, server).reward()
    label_index(found.checkpoint.name, found.checkpoint.labels, spec.label)

    def load() -> Reward:
        say(_loading(spec.model, server))
        return RewardModel(found, spec.label, format=form, chat_template=option("chat_template"), name=spec.alias)

    return load


def _loading(model: str, server: Endpoint | None) -> str:
    return f"Using {model} at {server.url}" if server else f"Loading {model}"


def hide_loading_bars() -> None:
    """Those of transformers only: the hub's show a download that can take minutes."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()
