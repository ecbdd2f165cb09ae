"""Answers the rows of one job."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rewardsteer.backends.base import has_template
from rewardsteer.batch.manifest import ANSWERS, Manifest, situation
from rewardsteer.batch.rows import cells_of, option_columns, read_options, read_prompt
from rewardsteer.batch.settings import stored_settings, todays_defaults
from rewardsteer.batch.work import Fields
from rewardsteer.config.defaults import ROW_SETTINGS, Defaults
from rewardsteer.config.run_config import RunConfig
from rewardsteer.core.result import Result
from rewardsteer.data.readers import Record
from rewardsteer.errors import InputError, UnavailableError
from rewardsteer.methods.beams import BestOfN
from rewardsteer.methods.default import default_method
from rewardsteer.methods.sample import Sample
from rewardsteer.request.options import nth_seed
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.steerer import Steerer

UNANSWERED: Fields = Result.of_error("", {}, 0).to_dict() | {"full_prompt": None}


def answers_manifest(config: RunConfig, own_settings: Mapping[str, Any], for_pairs: bool = False) -> Manifest:
    """The manifest of a job that begins today. Pairs need whole answers that are drawn apart, as best-of-n's are."""
    methods = {
        situation(reward, required): BestOfN() if for_pairs else default_method(reward != "none", required)
        for reward in ("preference", "label", "none")
        for required in (False, True)
    } | {situation("none", False): Sample()}
    settings = stored_settings(config, own_settings)
    described = {case: method.describe() for case, method in methods.items()}
    return Manifest(ANSWERS, settings, [*UNANSWERED], [*ROW_SETTINGS], todays_defaults(config), described)


@dataclass(frozen=True)
class Answerer:
    """A policy and its rewards, set up for one job. With `soft`, a row's own requirements count as rewards."""

    steerer: Steerer
    defaults: Defaults
    manifest: Manifest
    prompt_columns: Sequence[str]
    soft: bool

    @property
    def concurrency(self) -> int:
        """How many rows keep the models busy."""
        return self.steerer.concurrency

    async def work(self, row: int, record: Record) -> Fields:
        """The row's result. A server that is down stops the job, or every later row would fail too."""
        seed = nth_seed(self.manifest.settings["seed"], row - 1)
        try:
            request = await asyncio.to_thread(self._request, record, seed)
        except InputError as error:
            return Result.of_error(str(error), {}, seed).to_dict()
        result = await self.steerer.answer_or_error(request, fatal=(UnavailableError,))
        return result.to_dict() | {"full_prompt": self._full_prompt(request)}

    def _request(self, record: Record, seed: int) -> Request:
        cells = cells_of(record)
        prompt = read_prompt(cells, self.prompt_columns)
        columns = option_columns([*cells], self.manifest.option_columns, self.prompt_columns)
        options = read_options(cells, columns, self.defaults, self.soft)
        return Request.parse(prompt, options | {"seed": seed, "method": options["method"] or self._method(options)})

    def _method(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The default method for a row, as it was when the job began."""
        reward = options["reward"]
        kind = "none" if reward is None else "label" if all(map(_detects, reward.terms)) else "preference"
        return self.manifest.default_methods[situation(kind, bool(options["require"]))]

    def _full_prompt(self, request: Request) -> object:
        """The prompt with its system message, in TRL's format for this policy."""
        if has_template(self.steerer.backend):
            return [message._asdict() for message in request.conversation.messages]
        return request.conversation.transcript()


def _detects(reward: Reward) -> bool:
    """Whether a reward looks for one thing in an answer, as a label does, and does not judge the whole."""
    return isinstance(reward, Requirement) or (isinstance(reward, RewardModel) and reward.bounds == (0, 1))
