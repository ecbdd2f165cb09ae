"""Train a reward model on preference pairs."""

import argparse
import inspect
from pathlib import Path

from rewardsteer.cli import flags
from rewardsteer.cli.console import say, show, show_json
from rewardsteer.data.readers import UTF_8
from rewardsteer.training.recipe import FULL_RATE, LORA_RANK, LORA_RATE, Recipe
from rewardsteer.training.train import BASE, HELD_OUT_SHARE, train_reward


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    usual = "default: %(default)s"
    parser.add_argument("pairs", type=Path, nargs="+", metavar="PAIRS", help="files with chosen and rejected")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--base", default=BASE, metavar="ID", help=f"the model to start from ({usual})")
    held = parser.add_mutually_exclusive_group()
    held.add_argument("--held-out", type=Path, nargs="+", metavar="FILE", help="pairs to measure accuracy on")
    held.add_argument(
        "--held-out-share", type=float, default=HELD_OUT_SHARE, metavar="P", help=f"of PAIRS instead ({usual})"
    )
    parser.add_argument("--save-held-out", type=Path, metavar="FILE.jsonl", help="write the held-out pairs here")
    parser.add_argument("--lora", type=int, nargs="?", const=LORA_RANK, metavar="RANK", help="default rank: %(const)s")
    parser.add_argument("--epochs", type=float, default=Recipe.epochs, metavar="N", help=usual)
    parser.add_argument("--batch-size", type=int, default=Recipe.batch_size, metavar="N", help=usual)
    parser.add_argument("--learning-rate", type=float, metavar="R", help=f"default: {FULL_RATE}; LoRA: {LORA_RATE}")
    parser.add_argument("--max-length", type=int, default=Recipe.max_length, metavar="TOKENS", help=usual)
    parser.add_argument("--reward-format", metavar="FORMAT", help="chat, or a text with {response}")
    parser.add_argument("--seed", type=int, default=Recipe.seed, metavar="N", help=usual)
    parser.add_argument("--encoding", default=UTF_8, metavar="NAME", help="default: UTF-8")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    flags.add_model_flags(parser, "device", "dtype", "trust_remote_code")


def run(arguments: argparse.Namespace) -> None:
    """Train, and print how well the model does."""
    options = {name: getattr(arguments, name) for name in inspect.signature(train_reward).parameters}
    report = train_reward(**{name: value for name, value in options.items() if value is not None})
    if arguments.json:
        show_json(report.to_dict())
        say(report.verdict)
        return
    show(f"Held-out accuracy: {report.accuracy.scaled(100).show(1)}%")
    show(f"Preferring the shorter: {report.accuracy_of_shorter.scaled(100).show(1)}%")
    show(f"Preferring the longer: {report.accuracy_of_longer.scaled(100).show(1)}%")
    show(report.verdict)
