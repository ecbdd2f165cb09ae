"""A trained reward model or classifier."""

import asyncio
import math
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.formats import Format, check_format, usual_format
from rewardsteer.rewards.windows import Fitted, fit

if TYPE_CHECKING:
    import torch


class RewardModel(Reward):
    """Scores with the model's one raw logit or, given a `label`, with that label's probability.

    `format` is "chat", "pair", "response" or a text with {prompt} and {response}; by default it follows the model.
    """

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
    ) -> None:
        check_format(format)
        from rewardsteer.backends.checkpoint import RewardCheckpoint
        from rewardsteer.backends.local import LocalClassifier

        if not isinstance(model, RewardCheckpoint):
            model = RewardCheckpoint(model, tokenizer, device, dtype, trust_remote_code)
        self._index = label_index(model.name, model.labels, label)
        self.label = None if label is None else model.labels[self._index]
        self.name = name or (model.name if self.label is None else f"{model.name}:{self.label}")
        self._exclusive = len(model.labels) > 1 and model.config.problem_type != "multi_label_classification"
        self._regression = model.config.problem_type == "regression" and len(model.labels) > 1
        self.classifier = LocalClassifier(model)
        has_template = bool(chat_template or model.tokenizer.chat_template)
        format = format or usual_format(has_template, self.classifier.causal, len(model.labels))
        self.format = Format(format, model.tokenizer, chat_template)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        texts = list(dict.fromkeys(response.text for response in responses))
        fitted = await asyncio.to_thread(
            lambda: [fit(self.format, self.classifier.limit, context.conversation, text) for text in texts]
        )
        self._note(fitted, context)
        inputs = [window for each in fitted for window in each.windows]
        values = map(self._value, await self.classifier.classify(inputs, context.ticket))
        high_is_bad = self.label is not None if context.high_is_bad is None else context.high_is_bad
        worst = max if high_is_bad else min
        scores = {
            text: worst(map(self._as_number, islice(values, len(each.windows))))
            for text, each in zip(texts, fitted, strict=True)
        }
        return [scores[response.text] for response in responses]

    def _value(self, logits: list[float]) -> float:
        logit = logits[self._index]
        if self.label is None or self._regression:
            return logit
        rivals = logits if self._exclusive else [logit, 0.0]  # A sigmoid is a softmax against zero.
        return math.exp(logit - max(rivals)) / sum(math.exp(rival - max(rivals)) for rival in rivals)

    def _note(self, fitted: list[Fitted], context: Context) -> None:
        reads = f"{self.name} reads {self.classifier.limit:,} tokens"
        if any(each.lost_context for each in fitted):
            context.notes[f"{reads}, so it did not see the oldest part of the conversation."] = None
        if any(len(each.windows) > 1 for each in fitted):
            context.notes[f"{reads}, so it scored long responses in windows, and the worst one counted."] = None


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
