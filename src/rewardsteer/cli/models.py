"""The options that name models, and the loading of them. Every model is checked before any weights are read."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from rewardsteer.cli.console import say
from rewardsteer.cli.specs import RewardSpec, parse_reward
from rewardsteer.request import Request
from rewardsteer.rewards.base import Reward, WeightedSum
from rewardsteer.rewards.model import RewardModel, label_index
from rewardsteer.steerer import Steerer, limit_cache

if TYPE_CHECKING:
    from rewardsteer.backends.checkpoint import RewardCheckpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: the best there is)")
    parser.add_argument("--dtype", help="float32, bfloat16 or float16 (default: the device's fastest)")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="ID", help="hub id or folder (default: %(default)s)")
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
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that the models ship")
    add_device_arguments(parser)


def reward_specs(arguments: argparse.Namespace) -> list[RewardSpec]:
    return [parse_reward(text) for text in arguments.reward]


def find_policy(arguments: argparse.Namespace, request: Request | None = None) -> Callable[[], Steerer]:
    load = find_model(arguments, arguments.model, arguments.chat_template, request)
    if arguments.cache_gb is not None:
        limit_cache(arguments.cache_gb, arguments.device)
    return load


def find_model(
    arguments: argparse.Namespace, model: str, template: str | None = None, request: Request | None = None
) -> Callable[[], Steerer]:
    """Check a language model, and that the request fits it. Calling the result loads it."""
    hide_loading_bars()
    from rewardsteer.backends.checkpoint import PolicyCheckpoint
    from rewardsteer.backends.local import LocalPolicy

    checkpoint = PolicyCheckpoint(model, None, arguments.device, arguments.dtype, arguments.trust_remote_code)
    chat = checkpoint.chat(template)
    if request:
        chat.open(request.conversation, request.sampling.thinking)

    def load() -> Steerer:
        say(f"Loading {checkpoint.name}")
        return Steerer.on(LocalPolicy(checkpoint, chat))

    return load


def load_rewards(arguments: argparse.Namespace, specs: Sequence[RewardSpec]) -> list[Reward]:
    """A model that is named twice, as a reward and in a threshold, loads once."""
    found = {(spec.model, spec.label): spec for spec in specs if spec.own is None}
    loaders = {key: _find_reward(arguments, spec) for key, spec in found.items()}
    loaded = {key: load() for key, load in loaders.items()}
    return [loaded[spec.model, spec.label] if spec.own is None else spec.own for spec in specs]


def weighted(specs: Sequence[RewardSpec], rewards: Sequence[Reward]) -> Reward:
    terms = (reward * (1 if spec.weight is None else spec.weight) for spec, reward in zip(specs, rewards, strict=True))
    return sum(terms, WeightedSum({}))


def _find_reward(arguments: argparse.Namespace, spec: RewardSpec) -> Callable[[], Reward]:
    hide_loading_bars()
    from rewardsteer.backends.checkpoint import RewardCheckpoint

    device = getattr(arguments, "reward_device", None) or arguments.device
    checkpoint = RewardCheckpoint(spec.model, None, device, arguments.dtype, arguments.trust_remote_code)
    label_index(checkpoint.name, checkpoint.labels, spec.label)
    return partial(_load_reward, checkpoint, spec.label, arguments.reward_format)


def _load_reward(checkpoint: "RewardCheckpoint", label: str | None, form: str | None) -> Reward:
    say(f"Loading {checkpoint.name}")
    return RewardModel(checkpoint, label, format=form)


def hide_loading_bars() -> None:
    """Those of transformers only: the hub's show a download that can take minutes."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()
