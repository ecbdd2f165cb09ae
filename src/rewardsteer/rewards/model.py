"""A trained reward model or classifier."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rewardsteer.backends.base import Encoded
from rewardsteer.backends.loading import FoundReward, Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.formats import SAVED_FORMAT, Format, check_format, usual_format
from rewardsteer.rewards.passages import worst_passages
from rewardsteer.rewards.steps import Steps, check_steps
from rewardsteer.rewards.windows import Windowed

if TYPE_CHECKING:
    import torch


class RewardModel(Reward):
    """A model's one raw logit or, given a `label`, that label's probability. With `logit`, that label's raw logit.

    `format` is "chat", "pair", "response" or a text with {prompt} and {response}; by default it follows the model.
    With `keep_system=False`, the model does not see the conversation's system turn. A process reward model gives the
    "least", the "last" or the "product" of the probabilities of its `steps`, each of which ends at a `step_separator`.
    """

    reads_finished = False

    def __init__(
        self,
        model: object,
        label: str | None = None,
        *,
        logit: bool = False,
        format: str | None = None,
        keep_system: bool = True,
        steps: str | None = None,
        step_separator: str | None = None,
        chat_template: str | None = None,
        tokenizer: Any = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        quantize: str | None = None,
        trust_remote_code: bool = False,
        name: str | None = None,
        base_url: str | Endpoint | None = None,
    ) -> None:
        check_format(format)
        check_steps(steps, step_separator)
        location = Location(model, tokenizer, device, dtype, trust_remote_code, base_url, quantize)
        found = model if isinstance(model, FoundReward) else location.reward()
        checkpoint = found.checkpoint
        if checkpoint.scores_steps and (label or logit or format or chat_template):
            raise InputError(f"{checkpoint.name} scores steps, so it takes no label, logit, format or chat_template.")
        if not checkpoint.scores_steps and (steps or step_separator):
            raise InputError(f"{checkpoint.name} scores whole answers: leave out steps and step_separator.")
        self._steps = Steps(checkpoint.tokenizer, steps, step_separator) if checkpoint.scores_steps else None
        labels = checkpoint.labels
        self._index = label_index(checkpoint.name, labels, label)
        self.label = None if label is None else labels[self._index]
        self.name = name or reward_name(checkpoint.name, self.label, logit)
        self._exclusive = len(labels) > 1 and checkpoint.config.problem_type != "multi_label_classification"
        self._is_detector = self.label is not None and not logit
        regression = checkpoint.config.problem_type == "regression" and len(labels) > 1
        self._is_raw = regression or not (self._is_detector or checkpoint.scores_steps)
        self.bounds = Reward.bounds if self._is_raw else (0.0, 1.0)
        self._keep_system = keep_system
        self.classifier = found.load()
        has_template = bool(chat_template or checkpoint.tokenizer.chat_template)
        format = format or checkpoint.tokenizer.init_kwargs.get(SAVED_FORMAT)
        format = format or usual_format(has_template, self.classifier.reach.causal, labels)
        self.format = Format(format, checkpoint.tokenizer, chat_template)

    async def read(self, inputs: list[Encoded], context: Context) -> list[float]:
        """The score of each input, which must fit the model."""
        return [self._value(logits) for logits in await self.classifier.classify(inputs, context.lease)]

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        reach = self.classifier.reach
        if self.label is not None and context.thresholded and context.high_is_bad:
            return await worst_passages(self, responses, context, has_cache=reach.causal)
        if not self._keep_system:
            turns = tuple(message for message in context.conversation.messages if message.role != "system")
            context = replace(context, conversation=replace(context.conversation, messages=turns))
        high_is_bad = self._is_detector if context.high_is_bad is None else context.high_is_bad
        windowed = Windowed(self, self.name, self.format, reach.limit, self.read)
        if self._steps:
            return await self._steps.score(windowed, responses, context)
        return await windowed.worst(responses, context, high_is_bad)

    def _value(self, logits: list[float]) -> float:
        logit = logits[self._index]
        if self._is_raw:
            return logit
        rivals = logits if self._exclusive else [logit, 0.0]  # A sigmoid is a softmax against zero.
        return math.exp(logit - max(rivals)) / sum(math.exp(rival - max(rivals)) for rival in rivals)


def reward_name(model: str, label: str | None, logit: bool) -> str:
    """A reward model's default name, which is also how the command line writes it."""
    return model if label is None else f"{model}:{label}:logit" if logit else f"{model}:{label}"


def label_index(model: str, labels: list[str], label: str | None) -> int:
    """Which of the model's outputs `label` names, in any case."""
    choices = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
    if label is None and len(labels) > 1:
        raise InputError(_advice_on_labels(model, labels, choices))
    if label is None or label in labels:
        return 0 if label is None else labels.index(label)
    folded = [name.casefold() for name in labels]
    if str(label).casefold() not in folded:
        advice = f"choose one of {choices}" if len(labels) > 1 else "it gives one score, so leave the label out"
        raise InputError(f"{model} has no label {label!r}: {advice}.")
    return folded.index(str(label).casefold())


def _advice_on_labels(model: str, labels: list[str], choices: str) -> str:
    """A raw reward may be one output of several, and a softmax against an untrained one can rank it backwards."""
    if labels != [f"LABEL_{number}" for number in range(len(labels))]:
        return f"{model} has several labels: choose one of {choices}."
    return (
        f"{model} has {len(labels)} unnamed outputs, so see its model card: if one is a raw reward, take it as in "
        f'label="LABEL_0", logit=True (ID:LABEL_0:logit on the command line); for a class, choose one of {choices}.'
    )
