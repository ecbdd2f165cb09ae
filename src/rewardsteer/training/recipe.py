"""The settings of a training run."""

from dataclasses import dataclass

from rewardsteer.errors import InputError, check_integer, check_number
from rewardsteer.rewards.formats import check_format

FULL_RATE = 5e-5
LORA_RATE = 3e-4
LORA_RANK = 16


@dataclass(frozen=True)
class Recipe:
    """How to train, checked before anything loads."""

    format: str | None = None
    lora: int | None = None  # the adapter's rank
    epochs: float = 1.0
    batch_size: int = 8
    learning_rate: float | None = None
    max_length: int = 1024
    seed: int = 0

    def __post_init__(self) -> None:
        check_format(self.format)
        if self.format == "pair":
            raise InputError("The trainer reads one text, not a pair: use a format with {prompt} and {response}.")
        if self.lora is not None:
            check_integer("--lora", self.lora, 1, 4096)
        check_number("--epochs", self.epochs, 0.001, 1000)
        check_integer("--batch-size", self.batch_size, 1, 65536)
        check_number("--learning-rate", self.rate, 1e-9, 1)
        check_integer("--max-length", self.max_length, 16, 1_000_000)
        check_integer("--seed", self.seed, 0, 2**32 - 1)

    @property
    def rate(self) -> float:
        """The learning rate, given or default."""
        return (LORA_RATE if self.lora else FULL_RATE) if self.learning_rate is None else self.learning_rate
