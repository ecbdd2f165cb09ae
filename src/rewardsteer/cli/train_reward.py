"""Train a reward model on preference pairs."""

import argparse
import json
from collections import Counter
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from rewardsteer.batch.output import json_line
from rewardsteer.cli import models
from rewardsteer.cli.console import say, show, show_json
from rewardsteer.data.readers import Source
from rewardsteer.errors import InputError, SteerError, check_number, import_extra
from rewardsteer.rewards.model import RewardModel
from rewardsteer.training.accuracy import accuracy, accuracy_of_shorter
from rewardsteer.training.preferences import Preference, read_preferences, split
from rewardsteer.training.recipe import FULL_RATE, LORA_RANK, LORA_RATE, Recipe

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPORT, FORMAT = "training.json", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = "default: %(default)s"
    parser.add_argument("pairs", type=Path, nargs="+", metavar="PAIRS", help="files with chosen and rejected")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--base", default=BASE, metavar="ID", help=f"the model to start from ({usual})")
    held = parser.add_mutually_exclusive_group()
    held.add_argument("--held-out", type=Path, nargs="+", metavar="FILE", help="pairs to measure accuracy on")
    held.add_argument("--held-out-share", type=float, default=0.1, metavar="P", help=f"of PAIRS instead ({usual})")
    parser.add_argument("--save-held-out", type=Path, metavar="FILE.jsonl", help="write the held-out pairs here")
    parser.add_argument("--lora", type=int, nargs="?", const=LORA_RANK, metavar="RANK", help="default rank: %(const)s")
    parser.add_argument("--epochs", type=float, default=Recipe.epochs, metavar="N", help=usual)
    parser.add_argument("--batch-size", type=int, default=Recipe.batch_size, metavar="N", help=usual)
    parser.add_argument("--learning-rate", type=float, metavar="R", help=f"default: {FULL_RATE}; LoRA: {LORA_RATE}")
    parser.add_argument("--max-length", type=int, default=Recipe.max_length, metavar="TOKENS", help=usual)
    parser.add_argument("--reward-format", dest="format", metavar="FORMAT", help="chat, or a text with {response}")
    parser.add_argument("--seed", type=int, default=Recipe.seed, metavar="N", help=usual)
    parser.add_argument("--encoding", default="utf-8-sig", metavar="NAME", help="default: UTF-8")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that the base ships")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    models.add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    recipe = Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    _check_paths(arguments.output, arguments.save_held_out)
    skipped: Counter[str] = Counter()
    training, held_out = _read(arguments, skipped)
    for library in ("trl", "peft"):
        import_extra(library, "train", "Training")
    models.hide_loading_bars()
    from rewardsteer.training.fitting import BaseCheckpoint, Fitting

    loading = (None, arguments.device, arguments.dtype, arguments.trust_remote_code)
    fitting = Fitting(BaseCheckpoint(arguments.base, *loading), recipe)
    pairs = fitting.encode(training, skipped)
    for reason, count in skipped.items():
        say(f"Pairs left out because {reason}: {count:,}")
    say(f"Training on {len(pairs):,} pairs, with {len(held_out):,} held out")
    report: dict[str, Any] = {"rewardsteer_reward": FORMAT, "base": arguments.base, **asdict(recipe)}
    report |= {"format": fitting.format, "learning_rate": recipe.rate, "pairs": len(pairs), "left_out": skipped}
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        fitting.run(pairs, arguments.output)
        if arguments.save_held_out:
            arguments.save_held_out.write_bytes(b"".join(json_line(each.columns) for each in held_out))
        reward = RewardModel(
            arguments.output, device=arguments.device, dtype=arguments.dtype, trust_remote_code=loading[3]
        )
        ours, shorter = accuracy(reward, held_out), accuracy_of_shorter(held_out)
        report |= {"accuracy": ours._asdict(), "accuracy_of_shorter": shorter._asdict()}
        (arguments.output / REPORT).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise SteerError(f"Cannot write {error.filename or arguments.output}: {error.strerror or error}.") from error
    if arguments.json:
        show_json(report)
    else:
        show(f"Held-out accuracy: {ours.scaled(100).show(1)}%\nPreferring the shorter: {shorter.scaled(100).show(1)}%")
    say(f"Use it with --reward {arguments.output}")


def _check_paths(folder: Path, held_out: Path | None) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder: remove it, or choose another name.")
    if held_out and (held_out.exists() or not held_out.parent.is_dir()):
        raise InputError(f"Cannot write {held_out}: name a new file in a folder that exists.")


def _read(arguments: argparse.Namespace, skipped: Counter[str]) -> tuple[list[Preference], list[Preference]]:
    def read(paths: list[Path]) -> list[Preference]:
        return read_preferences([Source(path, "chosen", encoding=arguments.encoding) for path in paths], skipped)

    if not arguments.held_out:
        check_number("--held-out-share", arguments.held_out_share, 0.0001, 0.9)
        return split(read(arguments.pairs), arguments.held_out_share, arguments.seed)
    training, held_out = read(arguments.pairs), read(arguments.held_out)
    unseen = {each[:3] for each in held_out}
    kept = [each for each in training if each[:3] not in unseen]
    if not kept:
        raise InputError("Every pair is also in --held-out, which leaves none to train on: give it other pairs.")
    skipped += Counter({"they are also held out": len(training) - len(kept)})
    return kept, held_out
