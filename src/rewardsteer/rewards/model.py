"""A trained reward model or classifier."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rewardsteer.backends.base import Encoded
from rewardsteer.backends.loading import FoundReward, Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.formats import SAVED_FORMAT, Format, check_format, usual_format
from rewardsteer.rewards.windows import Windowed

if TYPE_CHECKING:
    import torch


class RewardModel(Reward):
    """Scores with the model's one raw logit or, given a `label`, with that label's probability.

    `format` is "chat", "pair", "response" or a text with {prompt} and {response}; by default it follows the model.
    """

    reads_finished = False

    def __init__(
        self,
        model: object,
        label: str | None = None,
        *,
        format: str | None = None,
        chat_template: str | None = None,
        tokenizer: Any = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        trust_remote_code: bool = False,
        name: str | None = None,
        base_url: str | Endpoint | None = None,
    ) -> None:
        check_format(format)
        location = Location(model, tokenizer, device, dtype, trust_remote_code, base_url)
        found = model if isinstance(model, FoundReward) else location.reward()
        model = found.checkpoint
        self._index = label_index(model.name, model.labels, label)
        self.label = None if label is None else model.labels[self._index]
        self.name = name or (model.name if self.label is None else f"{model.name}:{self.label}")
        self._exclusive = len(model.labels) > 1 and model.config.problem_type != "multi_label_classification"
        regression = model.config.problem_type == "regression" and len(model.labels) > 1
        self.is_preference = self.label is None or regression
        self.bounds = Reward.bounds if self.is_preference else (0.0, 1.0)
        self.classifier = found.load()
        has_template = bool(chat_template or model.tokenizer.chat_template)
        format = format or model.tokenizer.init_kwargs.get(SAVED_FORMAT)
        format = format or usual_format(has_template, self.classifier.reach.causal, len(model.labels))
        self.format = Format(format, model.tokenizer, chat_template)

    async def read(self, inputs: list[Encoded], context: Context) -> list[float]:
        return [self._value(logits) for logits in await self.classifier.classify(inputs, context.lease)]

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        windowed = Windowed(self, self.name, self.format, self.classifier.reach.limit, self.read)
        high_is_bad = self.label is not None if context.high_is_bad is None else context.high_is_bad
        return await windowed.score(responses, context, high_is_bad)

    def _value(self, logits: list[float]) -> float:
        logit = logits[self._index]
        if self.is_preference:
            return logit
        rivals = logits if self._exclusive else [logit, 0.0]  # A sigmoid is a softmax against zero.
        return math.exp(logit - max(rivals)) / sum(math.exp(rival - max(rivals)) for rival in rivals)


def label_index(model: str, labels: list[str], label: str | None) -> int:
    choices = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
    if label is None and len(labels) > 1:
        raise InputError(f"{model} has several labels: choose one of {choices}.")
    if label is None or label in labels:
        return 0 if label is None else labels.index(label)
    folded = [name.casefold() for name in labels]
    if str(label).casefold() not in folded:
        advice = f"choose one of {choices}" if len(labels) > 1 else "it gives one score, so leave the label out"
        raise InputError(f"{model} has no label {label!r}: {advice}.")
    return folded.index(str(label).casefold())
