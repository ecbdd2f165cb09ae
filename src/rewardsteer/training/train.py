"""Trains a reward model, from files of pairs to a folder and its report."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rewardsteer.config.models import hide_loading_bars, progress
from rewardsteer.data.readers import UTF_8, PathLike, Source
from rewardsteer.data.writing import json_line, replace_file, write_json
from rewardsteer.errors import InputError, SteerError, check_number, import_extra
from rewardsteer.rewards.model import RewardModel
from rewardsteer.training.accuracy import accuracy, accuracy_of_length
from rewardsteer.training.folder import check_folder, drafting
from rewardsteer.training.preferences import Preference, read_preferences, split, without
from rewardsteer.training.recipe import Recipe
from rewardsteer.training.report import TrainingReport

log = logging.getLogger("rewardsteer")

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_SHARE = 0.1
REPORT = "training.json"


def train_reward(
    pairs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    base: PathLike = BASE,
    held_out: PathLike | Sequence[PathLike] | None = None,
    held_out_share: float = HELD_OUT_SHARE,
    save_held_out: PathLike | None = None,
    lora: int | None = None,
    epochs: float = Recipe.epochs,
    batch_size: int = Recipe.batch_size,
    learning_rate: float | None = None,
    max_length: int = Recipe.max_length,
    reward_format: str | None = None,
    seed: int = Recipe.seed,
    encoding: str = UTF_8,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> TrainingReport:
    """Train a reward model on files of preference pairs, save it in the folder `output`, and measure it.

    The options are the flags of `rewardsteer train-reward`. Check the report's `beats_baseline` before using the model.
    """
    recipe = Recipe(reward_format, lora, epochs, batch_size, learning_rate, max_length, seed)
    folder = Path(output)
    check_folder(folder)
    left_out: Counter[str] = Counter()
    read = partial(_read, encoding=encoding, left_out=left_out)
    if held_out:
        unseen = read(held_out)
        seen = without(read(pairs), unseen, left_out)
    else:
        check_number("--held-out-share", held_out_share, 0.0001, 0.9)
        seen, unseen = split(read(pairs), held_out_share, seed)
    if save_held_out:
        _check_held_out_file(Path(save_held_out), unseen)
    for library in ("trl", "peft"):
        import_extra(library, "train", "Training")
    from rewardsteer.training.fitting import BaseCheckpoint, Fitting

    hide_loading_bars()
    fitting = Fitting(BaseCheckpoint(os.fspath(base), None, device, dtype, trust_remote_code), recipe)
    encoded = fitting.encode(seen, left_out)
    for reason, count in left_out.items():
        log.warning("Pairs left out because %s: %s", reason, f"{count:,}")
    settings = {"base": os.fspath(base), **asdict(recipe), "format": fitting.format, "learning_rate": recipe.rate}
    try:
        with drafting(folder) as draft:
            if save_held_out:
                replace_file(Path(save_held_out), _lines(unseen))
            progress.info("Training on %s pairs, with %s held out", f"{len(encoded):,}", f"{len(unseen):,}")
            fitting.run(encoded, draft)
            reward = RewardModel(draft, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
            baselines = (accuracy_of_length(unseen, longer) for longer in (False, True))
            report = TrainingReport(folder, settings, len(encoded), left_out, accuracy(reward, unseen), *baselines)
            write_json(draft / REPORT, report.to_dict())
    except OSError as error:
        advice = "Mend that and run the same command again"
        raise SteerError(f"Cannot write {error.filename or folder}: {error.strerror or error}. {advice}.") from error
    return report


def _read(paths: PathLike | Sequence[PathLike], encoding: str, left_out: Counter[str]) -> list[Preference]:
    listed = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    sources = [Source(Path(path), "chosen", encoding=encoding, flags=("--encoding",)) for path in listed]
    return read_preferences(sources, left_out)


def _lines(preferences: list[Preference]) -> list[bytes]:
    return [json_line(each.columns) for each in preferences]


def _check_held_out_file(path: Path, held_out: list[Preference]) -> None:
    """A file with these very pairs is from an earlier try, and may be written again."""
    is_taken = path.exists() and not (path.is_file() and path.read_bytes() == b"".join(_lines(held_out)))
    if is_taken or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: name a new file in a folder that exists.")
