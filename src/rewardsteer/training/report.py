"""What a training run did, and whether its model is worth using."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardsteer.core.estimates import Estimate

FORMAT = 1


@dataclass(frozen=True)
class TrainingReport:
    """A trained reward's accuracy on held-out pairs, beside that of judging by length alone."""

    folder: Path
    settings: Mapping[str, Any]
    pairs: int  # that it was trained on
    left_out: Mapping[str, int]  # pairs, by the reason
    accuracy: Estimate
    accuracy_of_shorter: Estimate
    accuracy_of_longer: Estimate

    @property
    def baseline(self) -> float:
        """The accuracy of the better rule of length, which is never below that of a coin."""
        return max(self.accuracy_of_shorter.value, self.accuracy_of_longer.value)

    @property
    def beats_baseline(self) -> bool:
        """Whether the whole 95% interval of the accuracy lies above the baseline."""
        return (self.accuracy.low or 0) > self.baseline

    @property
    def verdict(self) -> str:
        """What the figures mean, and what to do next."""
        if self.beats_baseline:
            return f"It beats the baseline. Use it with --reward {self.folder}"
        better = "shorter" if self.baseline == self.accuracy_of_shorter.value else "longer"
        rule = f"always preferring the {better} answer"
        if self.accuracy.value <= self.baseline:
            return f"This model does not beat {rule}, so do not steer with it. Try more pairs or a larger --base."
        advice = "Hold out more pairs before you rely on it"
        return f"This model is not shown to beat {rule}: on so few pairs its lead may be chance. {advice}."

    def to_dict(self) -> dict[str, Any]:
        """The report as `training.json` holds it."""
        return {
            "rewardsteer_reward": FORMAT,
            **self.settings,
            "pairs": self.pairs,
            "left_out": dict(self.left_out),
            "accuracy": self.accuracy._asdict(),
            "accuracy_of_shorter": self.accuracy_of_shorter._asdict(),
            "accuracy_of_longer": self.accuracy_of_longer._asdict(),
            "beats_baseline": self.beats_baseline,
        }
