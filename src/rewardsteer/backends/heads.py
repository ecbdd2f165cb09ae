"""Reward heads that transformers' sequence classifiers do not load: value heads, biases, and heads that score steps.

Each is one linear layer on a causal model's last hidden state. Its weight becomes the stock classifier's `score`, so it
runs on the cached path, and its bias is added to the logits afterwards.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from logging import ERROR
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, logging
from transformers.utils.hub import cached_file

from rewardsteer.backends.base import Encoded
from rewardsteer.backends.checkpoint import RewardCheckpoint
from rewardsteer.backends.local import LocalClassifier
from rewardsteer.core.lease import CacheLease
from rewardsteer.errors import ModelError

HEAD_NAMES = ("v_head.summary", "value_head", "score")  # TRL's, OpenRLHF's, and transformers' own
HEAD_FILES = ("value_head.safetensors", "value_head.bin")  # beside the model, as LLaMA-Factory saves them


class SavedHead(NamedTuple):
    """A head's name among the saved tensors, and the file that each of its tensors is in."""

    name: str
    files: dict[str, str]


class HeadCheckpoint(RewardCheckpoint):
    """A reward checkpoint for this process, whose head may be of any of these kinds."""

    plain_architectures = ("RewardModel", "CriticModel", "LLMForSequenceRegression")  # OpenRLHF's
    _head: SavedHead | None = None
    _bias: list[float] | None = None

    @property
    def labels(self) -> list[str]:
        """The names of the logits that `finish` gives."""
        return super().labels[:1] if self.scores_steps else super().labels

    def finish(self, logits: list[float]) -> list[float]:
        """The head's outputs, from the stock classifier's. A step has one: the log-odds that it is right."""
        if self._bias:
            logits = [logit + bias for logit, bias in zip(logits, self._bias, strict=True)]
        return [logits[1] - logits[0]] if self.scores_steps and len(logits) == 2 else logits

    def _check_kind(self) -> None:
        has_own_code = self._trust and self.auto_class.__name__ in getattr(self.config, "auto_map", {})
        is_classifier = has_own_code or self._architecture.endswith("ForSequenceClassification")
        if self.loaded is None and self._base == self.name and not is_classifier:
            with self._explained_load():
                self._head = find_head(self.name, getattr(self.config, "value_head_prefix", None))
        if self._head is None:
            super()._check_kind()
            return
        self.scores_steps = self._architecture.endswith("ForTokenClassification")
        if not self.scores_steps:
            self.config.num_labels = 1
        elif len(super().labels) > 2:
            raise ModelError(f"{self.name} gives {self.config.num_labels} labels a token: a step reward needs two.")
        self.config.get_text_config().pad_token_id = None  # These heads read the last token, whatever it is.

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, dict[str, Any]]:
        with _without_load_report(self._head is not None):
            model, report = super()._read(dtype)
        head = self._head or (find_head(self._base) if "score.bias" in report["unexpected_keys"] else None)
        if head is None:
            return model, report
        tensors = {key.rpartition(".")[2]: _tensor(self._base, file, key) for key, file in head.files.items()}
        score = getattr(model, "score", None)
        unused = {key for key in report["unexpected_keys"] if key not in head.files and "lm_head" not in key}
        if unused or not isinstance(score, torch.nn.Linear) or score.weight.shape != tensors["weight"].shape:
            raise ModelError(f"The head of {self.name} is not one linear layer on a causal model: use another model.")
        score.weight.data = tensors["weight"].to(score.weight.dtype)
        self._bias = tensors["bias"].tolist() if "bias" in tensors else None
        return model, report | {"missing_keys": set(report["missing_keys"]) - {"score.weight"}}


class HeadClassifier(LocalClassifier):
    """A reward model in this process, with its head's bias."""

    _checkpoint: HeadCheckpoint

    async def classify(self, inputs: Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        """The raw logits of each input."""
        return [self._checkpoint.finish(logits) for logits in await super().classify(inputs, lease)]


def find_head(model: str, stated_name: str | None = None) -> SavedHead | None:
    """Where a model's head is saved, if it has one. This downloads no model's weights."""
    files = _files_by_tensor(model)
    for file in HEAD_FILES:
        if path := _find(model, file):
            files |= dict.fromkeys(_keys(path), file)
    for name in filter(None, (stated_name, *HEAD_NAMES)):
        if f"{name}.weight" in files:
            return SavedHead(name, {key: files[key] for key in (f"{name}.weight", f"{name}.bias") if key in files})
    return None


def _files_by_tensor(model: str) -> dict[str, str]:
    for index in (SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_INDEX_NAME):
        if path := _find(model, index):
            return dict(json.loads(Path(path).read_bytes())["weight_map"])
    for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if path := _find(model, file, local_files_only=True):
            return dict.fromkeys(_keys(path), file)
    if not Path(model).is_dir():
        with suppress(OSError, huggingface_hub.errors.NotASafetensorsRepoError):
            return huggingface_hub.get_safetensors_metadata(model).weight_map
    return {}


def _find(model: str, file: str, local_files_only: bool = False) -> str | None:
    with suppress(OSError):
        return cached_file(model, file, local_files_only=local_files_only)
    return None


def _keys(path: str) -> list[str]:
    if not path.endswith(".safetensors"):
        return list(torch.load(path, "meta", weights_only=True))
    with safe_open(path, "pt") as tensors:
        return list(tensors.keys())


def _tensor(model: str, file: str, key: str) -> Tensor:
    path = str(cached_file(model, file))
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(key)
    else:
        tensor = torch.load(path, "cpu", weights_only=True, mmap=True)[key]
    return tensor.clone()


@contextmanager
def _without_load_report(hidden: bool) -> Iterator[None]:
    """transformers would warn that the head is random, just before it is put in."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(ERROR if hidden else verbosity)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
