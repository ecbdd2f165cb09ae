"""NLI models, which say whether one text entails another, and principles as they judge them."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from rewardsteer.backends.base import Encoded
from rewardsteer.backends.loading import FoundReward, Location
from rewardsteer.core.conversation import Conversation
from rewardsteer.errors import InputError, ModelError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.formats import Format, entails
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.windows import Windowed

if TYPE_CHECKING:
    import torch

DEFAULT_NLI_MODEL = "MoritzLaurer/deberta-v3-large-zeroshot-v2.0"
DEFAULT_NLI_LIMIT = 512
LONGEST_TOKEN = 32  # characters
PRINCIPLE_SHARE = 2  # A principle may take half of what the model reads.

_loading = threading.Lock()


def find_nli_model(location: Location) -> FoundReward:
    """Check that the model at `location` is an NLI model, without loading it."""
    found = location.reward()
    if not entails(found.checkpoint.labels):
        raise ModelError(f"{found.checkpoint.name} has no entailment label: use an NLI model like {DEFAULT_NLI_MODEL}.")
    return found


class NliModel(RewardModel):
    """The probability that a premise, given as the prompt, entails a hypothesis, given as the response."""

    def __init__(self, found: FoundReward) -> None:
        super().__init__(found, "entailment", format="pair")


@dataclass(frozen=True)
class DefaultNliModel:
    """Stands for the default NLI model, which loads once for all who use it, when it is first needed."""

    device: "str | torch.device | None" = None
    dtype: "str | torch.dtype | None" = None
    quantize: str | None = None

    @classmethod
    def of(cls, loading: Mapping[str, Any]) -> Self:
        """The default model with a user's `loading` options."""
        if unknown := loading.keys() - {field.name for field in fields(cls)}:
            raise InputError(f"{min(unknown)} applies only to a model that you name: pass model= too.")
        return cls(**loading)

    def load(self) -> NliModel:
        """The loaded model."""
        with _loading:
            return _load_once(Location(DEFAULT_NLI_MODEL, device=self.device, dtype=self.dtype, quantize=self.quantize))


@cache
def _load_once(location: Location) -> NliModel:
    return NliModel(find_nli_model(location))


async def loaded(model: NliModel | DefaultNliModel) -> NliModel:
    """`model`, ready to score."""
    return model if isinstance(model, NliModel) else await asyncio.to_thread(model.load)


class Entailed(Reward):
    """The probability that a conversation and its answer entail a principle."""

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(self, name: str, principle: str, model: NliModel | DefaultNliModel) -> None:
        self.name = name
        self._principle = principle
        self._model = model
        if isinstance(model, NliModel):
            self._check_length(len(model.format.tokenizer.offsets(principle)), model.classifier.reach.limit)
        else:  # Its tokenizer is not loaded yet, so this is the fewest tokens that the principle can have.
            self._check_length(max(len(principle.split()), len(principle) // LONGEST_TOKEN), DEFAULT_NLI_LIMIT)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        model = await loaded(self._model)
        limit = model.classifier.reach.limit
        self._check_length(len(model.format.tokenizer.offsets(self._principle)), limit)
        windowed = Windowed(self, "The judge", _PrincipleFormat(model.format, self._principle), limit, model.read)
        if context.thresholded:
            return await windowed.worst(responses, context, bool(context.high_is_bad))
        # One window can meet "contains an apology" and one can break "has no insults". The mean shows either.
        return await windowed.mean(responses, context)

    @staticmethod
    def _check_length(tokens: int, limit: int) -> None:
        if tokens > limit // PRINCIPLE_SHARE:
            raise InputError(
                f"The principle is longer than the {limit // PRINCIPLE_SHARE:,} tokens that this judge takes: "
                "shorten it, or let a language model judge it."
            )


class _PrincipleFormat:
    """The last exchange is the premise. An NLI model would hold earlier answers against the principle too."""

    reads_prompt = True

    def __init__(self, pair: Format, principle: str) -> None:
        self.tokenizer = pair.tokenizer
        self._pair = pair
        self._principle = principle

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        return self._pair.encode_pair(f"User: {conversation.instruction}\nAnswer: {response}", self._principle)
