"""Runs each case, ours and plain, after a warm-up and with empty caches."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rewardsteer.bench.fixed_mutation import FixedDarwin
from rewardsteer.bench.plain import KEEP, PERIOD, N, Plain
from rewardsteer.bench.subjects import Subjects
from rewardsteer.errors import InputError
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin import Darwin
from rewardsteer.methods.sample import Sample
from rewardsteer.result import Result

CPU_TOKENS, GPU_TOKENS, STEPS, WARM_UP_TOKENS = 320, 480, 64, 4


@dataclass(frozen=True)
class Timing:
    case: str
    tokens: int
    seconds: float
    plain_seconds: float | None
    details: dict[str, Any] = field(default_factory=dict)


class Suite:
    def __init__(self, subjects: Subjects, prompt: str, tokens: int | None, repeats: int, with_plain: bool) -> None:
        self._subjects, self._prompt, self._repeats, self._with_plain = subjects, prompt, repeats, with_plain
        self._tokens = tokens or (GPU_TOKENS if subjects.engine.device.type == "cuda" else CPU_TOKENS)
        self._plain = Plain(subjects.policy, subjects.tokenizer)
        self._plain_seconds: dict[tuple[str, int], float] = {}
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every length, which would slow the baseline.

    def time(self, case: str) -> Timing:
        if case == "step":
            return self._step()
        reward = None if case == "sample" else self._subjects.reward
        seconds, result = self._ours(self._tokens, self._method(case), reward)
        plain = self._time_plain(case.removesuffix("-list"), self._tokens)
        details = {"policy_computed": result.stats.policy_computed, "reward_computed": result.stats.reward_computed}
        return Timing(case, self._tokens, seconds, plain, details)

    def _step(self) -> Timing:
        """The difference between a long answer and a one-token one, so that the prompt does not count."""
        long, short = (self._ours(tokens, BestOfN(N), lambda *_: 0.0)[0] for tokens in (STEPS + 1, 1))
        plain_long, plain_short = (self._time_plain("step", tokens) for tokens in (STEPS + 1, 1))
        timing = Timing("step", 1, (long - short) / STEPS, None)
        return (
            replace(timing, plain_seconds=(plain_long - plain_short) / STEPS) if plain_long and plain_short else timing
        )

    def _method(self, case: str) -> Method:
        darwin = FixedDarwin if self._subjects.random_weights else Darwin
        return {
            "sample": Sample(),
            "best-of-n": BestOfN(N),
            "replacement": Replacement(N, PERIOD, KEEP),
            "darwin": darwin(N, 1, PERIOD, KEEP),
            "darwin-list": FixedDarwin(N, 1, PERIOD, KEEP, mutation="list"),
        }[case]

    def _ours(self, tokens: int, method: Method, reward: Any) -> tuple[float, Result]:
        """The warm-up is a whole run, so that a GPU has captured the graphs that this case needs."""
        times = []
        for _ in range(1 + self._repeats):
            self._subjects.engine.empty_caches()
            started = time.perf_counter()
            result = self._subjects.steerer.generate(
                self._prompt, method=method, reward=reward, min_tokens=tokens, max_tokens=tokens, seed=0
            )
            times.append(time.perf_counter() - started)
            if len(result.token_ids) != tokens:
                raise InputError(f"The prompt and {tokens:,} tokens do not fit the model's context: lower --tokens.")
        return statistics.median(times[1:]), result

    def _time_plain(self, case: str, tokens: int) -> float | None:
        if self._with_plain and (case, tokens) not in self._plain_seconds:
            times = [self._timed(self._baseline(case), count) for count in (WARM_UP_TOKENS, *[tokens] * self._repeats)]
            self._plain_seconds[case, tokens] = statistics.median(times[1:])
        return self._plain_seconds.get((case, tokens))

    def _baseline(self, case: str) -> Callable[[int], object]:
        plain, prompt = self._plain, self._prompt
        if case in ("step", "sample"):
            return lambda tokens: plain.generate([plain.encode(prompt)] * (N if case == "step" else 1), tokens)
        scorer = self._subjects.scorer
        if case == "darwin":
            return lambda tokens: plain.darwin(scorer, prompt, tokens)
        return lambda tokens: plain.replacement(
            scorer, prompt, [prompt] * N, tokens, PERIOD if case == "replacement" else tokens
        )

    def _timed(self, baseline: Callable[[int], object], tokens: int) -> float:
        """On the engine's thread, so that both sides have the same OpenMP workers."""
        torch.manual_seed(0)
        started = time.perf_counter()
        self._subjects.engine.call(lambda: baseline(tokens))
        return time.perf_counter() - started
