"""The options that name models, and the loading of them. Every model is checked before any weights are read."""

import argparse
from collections.abc import Callable, Mapping, Sequence

from rewardsteer.cli.console import say
from rewardsteer.cli.specs import RewardSpec
from rewardsteer.request import Request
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


def policy_name(arguments: argparse.Namespace) -> str:
    return DEFAULT_MODEL if arguments.model is None else str(arguments.model)


def find_policy(arguments: argparse.Namespace, request: Request | None = None) -> Callable[[], Steerer]:
    load = find_model(arguments, policy_name(arguments), arguments.chat_template, request)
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


def weights_of(specs: Sequence[RewardSpec]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for spec in specs:
        weights[spec.name] = weights.get(spec.name, 0) + (1 if spec.weight is None else spec.weight)
    return weights


def load_rewards(arguments: argparse.Namespace, specs: Mapping[str, RewardSpec]) -> dict[str, Reward]:
    loaders = {name: _find_reward(arguments, spec) for name, spec in specs.items() if spec.own is None}
    return {name: loaders[name]() if spec.own is None else spec.own for name, spec in specs.items()}


def _find_reward(arguments: argparse.Namespace, spec: RewardSpec) -> Callable[[], Reward]:
    hide_loading_bars()
    from rewardsteer.backends.checkpoint import RewardCheckpoint

    option, usual_device = spec.options.get, getattr(arguments, "reward_device", None) or arguments.device
    form, device, dtype = (
        option("format", arguments.reward_format),
        option("device", usual_device),
        option("dtype", arguments.dtype),
    )
    check_format(form)
    checkpoint = RewardCheckpoint(spec.model, None, device, dtype, arguments.trust_remote_code)
    label_index(checkpoint.name, checkpoint.labels, spec.label)

    def load() -> Reward:
        say(f"Loading {checkpoint.name}")
        return RewardModel(checkpoint, spec.label, format=form, chat_template=option("chat_template"), name=spec.alias)

    return load


def hide_loading_bars() -> None:
    """Those of transformers only: the hub's show a download that can take minutes."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()
