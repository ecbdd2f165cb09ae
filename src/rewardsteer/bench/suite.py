"""Runs each case, ours and plain, after a warm-up and with empty caches."""

import random
import statistics
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from rewardsteer.backends.base import Row
from rewardsteer.bench.cases import Case, Cases, turn_rate
from rewardsteer.bench.catalogue import DEAL_CASES, PROMPT, PROMPTS
from rewardsteer.bench.plain import N, Plain
from rewardsteer.bench.subjects import Subjects
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.result import Result
from rewardsteer.core.sampling_params import PAPER_TEMPERATURE, SamplingParams
from rewardsteer.engine.thread import without_cudnn_attention
from rewardsteer.errors import InputError, import_extra
from rewardsteer.methods.deal.algorithm import DeAL
from rewardsteer.methods.sample import Sample

CPU_TOKENS = 320
GPU_TOKENS = 480
DEAL_TOKENS = 128
PREFILL_TOKENS = 512
WARM_UP_TOKENS = 4
STEPS = 32
STEP_CONTEXT = 100
PLAIN_ROWS = 4


@dataclass(frozen=True)
class Timing:
    """One case's seconds, ours and plain."""

    case: str
    tokens: int
    seconds: float
    plain_seconds: float | None
    details: dict[str, Any] = field(default_factory=dict)


class TimedRun(NamedTuple):
    """One search, with the seconds to its end and to its first text."""

    seconds: float
    first_text: float
    result: Result


class Suite:
    """Times cases on one set of models."""

    def __init__(
        self, subjects: Subjects, prompt: str | None, tokens: int | None, repeats: int, with_plain: bool
    ) -> None:
        self._subjects = subjects
        self._prompt = prompt
        self._tokens = tokens
        self._repeats = repeats
        self._with_plain = with_plain
        self._plain_seconds: dict[tuple[str, int], float] = {}

    @without_cudnn_attention()  # It would slow the baseline.
    def time(self, name: str, rows: int | None, prompts: list[str]) -> Timing:
        """Time one case. `rows` is the width of a step or a batch, and `prompts` are the batch's."""
        if name == "step":
            return self._step(rows or N)
        if name == "prefill":
            return self._prefill(self._tokens or PREFILL_TOKENS)
        if name == "batch":
            return self._batch(prompts, rows or (64 if self._on_gpu else 32))
        tokens = self._length(name)
        return self._served(name, tokens) if name in ("clients", "http") else self._search(name, tokens)

    def _search(self, name: str, tokens: int) -> Timing:
        prompt = self._prompt or PROMPTS.get(name, PROMPT)
        case = Cases(self._subjects, prompt).build(name, tokens)._replace(prompt=prompt)
        seconds, first_text, result = self._ours(case, tokens)
        details: dict[str, Any] = {"computed": f"{result.stats.policy_computed}+{result.stats.reward_computed}"}
        if isinstance(case.method, DeAL):
            details |= {
                "weight": case.method.weight,
                "turns": f"{turn_rate(result):.0%}",
                "first text": f"{first_text:.1f} s",
            }
        return Timing(name, tokens, seconds, self._plain(name.removesuffix("-list"), case, tokens), details)

    def _batch(self, prompts: list[str], rows: int) -> Timing:
        """Replacement on many prompts at once. The plain loop is timed on four of them, and scaled."""
        tokens = self._length("batch")
        prompts = prompts[:rows] or [f"{row}. {self._prompt or PROMPT}" for row in range(rows)]
        cases = [Cases(self._subjects, prompt).build("replacement", tokens) for prompt in prompts[:PLAIN_ROWS]]
        for length in (tokens if self._on_gpu else WARM_UP_TOKENS, tokens):
            self._subjects.engine.empty_caches()
            started = time.perf_counter()
            results = self._subjects.steerer.batch(
                prompts, method=cases[0].method, reward=cases[0].reward, min_tokens=length, max_tokens=length, seed=0
            )
            seconds = time.perf_counter() - started
            if errors := [result.error for result in results if result.error]:
                raise InputError(errors[0])
        plain = [self._plain(f"batch {row}", case, tokens) or 0 for row, case in enumerate(cases)]
        return Timing(
            "batch", tokens, seconds, statistics.mean(plain) * len(prompts) or None, {"prompts": len(prompts)}
        )

    def _served(self, name: str, tokens: int) -> Timing:
        import_extra("uvicorn", "server", f"The case {name}")
        from rewardsteer.bench.served import Served

        with Served(self._subjects, self._prompt or PROMPT, tokens) as served:
            seconds, details = served.clients(self._repeats) if name == "clients" else served.overhead(self._repeats)
        return Timing(name, tokens, seconds, None, details)

    @property
    def _on_gpu(self) -> bool:
        return self._subjects.engine.device.type == "cuda"

    def _length(self, name: str) -> int:
        return self._tokens or (DEAL_TOKENS if name in DEAL_CASES else GPU_TOKENS if self._on_gpu else CPU_TOKENS)

    def _step(self, rows: int) -> Timing:
        """Rows that share nothing go from 100 tokens of context to 132. Reading their prompts is not timed."""
        prompts = self._random_prompts(rows, STEP_CONTEXT)
        self._subjects.engine.empty_caches()
        _, *times = (self._continue(prompts, STEPS, key) for key in range(1 + self._repeats))
        case = Case(Sample(), None, partial(Plain(self._subjects).generate, prompts))
        long, short = (self._plain(f"step {rows}", case, tokens) for tokens in (STEPS + 1, 1))
        plain = (long - short) / STEPS if long and short else None
        return Timing("step", 1, statistics.median(times) / STEPS, plain, {"rows": rows})

    def _prefill(self, tokens: int) -> Timing:
        """Read a prompt that the cache has not seen, and write one token."""
        prompts = self._random_prompts(1 + self._repeats, tokens)
        _, *times = (self._continue([prompt], 1, 0) for prompt in prompts)
        seconds = statistics.median(times)
        case = Case(Sample(), None, partial(Plain(self._subjects).generate, prompts[:1]))
        return Timing(
            "prefill", tokens, seconds, self._plain("prefill", case, 1), {"tokens a second": round(tokens / seconds)}
        )

    def _random_prompts(self, count: int, length: int) -> list[list[int]]:
        draw = random.Random(length)
        return [draw.choices(range(4, len(self._subjects.tokenizer)), k=length) for _ in range(count)]

    def _continue(self, prompts: list[list[int]], tokens: int, key: int) -> float:
        how = Decoding(tokens, temperature=PAPER_TEMPERATURE, top_k=SamplingParams.top_k, key=key)
        rows = [Row(tuple(prompt), how) for prompt in prompts]
        with CacheLease() as lease:
            started = time.perf_counter()
            event_loop.run(self._subjects.backend.generate(rows, lease, lease.policy))
            return time.perf_counter() - started

    def _ours(self, case: Case, tokens: int) -> TimedRun:
        """The warm-up is a whole run, so that a GPU has captured the graphs that this case needs."""
        _, *runs = (self._run(case, tokens) for _ in range(1 + self._repeats))
        return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]

    def _run(self, case: Case, tokens: int) -> TimedRun:
        self._subjects.engine.empty_caches()
        started = time.perf_counter()
        first_text = 0.0
        options: dict[str, Any] = {"min_tokens": tokens, "max_tokens": tokens, "seed": 0}
        for update in self._subjects.steerer.stream(case.prompt, method=case.method, reward=case.reward, **options):
            if update.text and not first_text:
                first_text = time.perf_counter() - started
        if update.result is None or len(update.result.token_ids) != tokens:
            raise InputError(f"The prompt and {tokens:,} tokens do not fit the model's context: lower --tokens.")
        return TimedRun(time.perf_counter() - started, first_text, update.result)

    def _plain(self, name: str, case: Case, tokens: int) -> float | None:
        if self._with_plain and (name, tokens) not in self._plain_seconds:
            _, *times = (self._timed(case, count) for count in (WARM_UP_TOKENS, *[tokens] * self._repeats))
            self._plain_seconds[name, tokens] = statistics.median(times)
        return self._plain_seconds.get((name, tokens))

    def _timed(self, case: Case, tokens: int) -> float:
        """On the engine's thread, so that both sides have the same OpenMP workers."""
        torch.manual_seed(0)
        started = time.perf_counter()
        self._subjects.engine.call(lambda: case.plain(tokens))
        return time.perf_counter() - started
