"""A configuration whose rewards are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rewardsteer.config.steer_spec import STEER_SETTINGS, SteerSpec
from rewardsteer.core.settings import read_settings
from rewardsteer.request.options import OPTION_SETTINGS
from rewardsteer.rewards.base import Reward

JOB_WIDE = ("seed", "logprobs", "top_logprobs")  # Data sets have columns of these names that mean other things.
ROW_SETTINGS = {name: setting for name, setting in (STEER_SETTINGS | OPTION_SETTINGS).items() if name not in JOB_WIDE}


@dataclass(frozen=True)
class Defaults:
    """What a command or a server applies to every request, with the rewards that names stand for."""

    steer: SteerSpec = field(default_factory=SteerSpec)
    rewards: Mapping[str, Reward] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # any of `OPTION_SETTINGS`
    judge: object = None

    def with_seed(self, seed: int) -> Self:
        """The same, with this seed."""
        return replace(self, sampling={**self.sampling, "seed": seed})

    def options(self, steer: SteerSpec | None = None) -> dict[str, Any]:
        """The keywords of `Steerer.generate`, with `steer` in place of our own."""
        return {**self.sampling, **(steer or self.steer).options(self.rewards, self.judge)}

    def row_options(self, cells: Mapping[str, Any], soft: bool = False) -> dict[str, Any]:
        """The keywords of `Steerer.generate` for one row. Cells that `ROW_SETTINGS` does not name are left alone."""
        own = SteerSpec.parse({key: cells.get(key) for key in STEER_SETTINGS}, soft)
        sampling = {name: cells.get(name) for name in OPTION_SETTINGS if name in ROW_SETTINGS}
        return self.options(own.added_to(self.steer, replacing=True)) | read_settings(sampling, ROW_SETTINGS, "a row")
