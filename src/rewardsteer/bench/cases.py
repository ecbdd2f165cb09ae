"""What each case runs: our method and reward, and the same on stock transformers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardsteer.bench.catalogue import KEYWORDS, SENTIMENT, TOXICITY
from rewardsteer.bench.fixed_mutation import FixedDarwin
from rewardsteer.bench.plain import KEEP, PERIOD, N, Plain
from rewardsteer.bench.subjects import Subjects
from rewardsteer.core.result import Result
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.deal.algorithm import ARGS, BOUNDED_WEIGHT, DeAL
from rewardsteer.methods.sample import Sample
from rewardsteer.rewards.base import Response, RewardLike
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.constraints import Keywords

Scorer = Callable[[list[list[int]]], list[float]]

WEIGHT_RANGE, WEIGHT_TRIALS = (1e-3, 1e3), 7


class Case(NamedTuple):
    method: Method
    reward: RewardLike | None
    plain: Callable[[int], object]  # takes the answer's length
    prompt: str = ""


def turn_rate(result: Result) -> float:
    return sum(event["event"] == "turn" for event in result.trace) / len(result.token_ids)


class Cases:
    def __init__(self, subjects: Subjects, prompt: str) -> None:
        self._subjects, self._prompt = subjects, prompt
        self._plain = Plain(subjects.policy, subjects.tokenizer)

    def build(self, name: str, tokens: int) -> Case:
        plain, prompt = self._plain, self._prompt
        if name == "sample":
            return Case(Sample(), None, partial(plain.generate, [plain.encode(prompt)]))
        if name == "deal-keywords":
            keywords = Keywords(KEYWORDS)
            return self._deal(keywords, lambda answers: [keywords.measure(Response(plain.decode(a))) for a in answers])
        if name in ("deal-sentiment", "deal-toxicity"):
            return self._deal(
                *self._classifier(*((SENTIMENT, "POSITIVE", 1) if "sentiment" in name else (TOXICITY, "toxic", -1)))
            )
        return self._with_causal_reward(name, tokens)

    def _with_causal_reward(self, name: str, tokens: int) -> Case:
        plain, prompt, reward, scorer = self._plain, self._prompt, self._subjects.reward, self._subjects.scorer
        if name in ("best-of-n", "replacement"):
            method, period = (BestOfN(N), None) if name == "best-of-n" else (Replacement(N, PERIOD, KEEP), PERIOD)
            return Case(method, reward, lambda n: plain.replacement(scorer, prompt, [prompt] * N, n, period or n))
        if name.startswith("darwin"):
            form = "list" if name == "darwin-list" else "rewrite"
            darwin = FixedDarwin if form == "list" or self._subjects.random_weights else Darwin
            return Case(darwin(N, 1, PERIOD, KEEP, mutation=form), reward, partial(plain.darwin, scorer, prompt))
        kind, _, percent = name.partition("-turns-")
        deal = ARGS() if kind == "args" else DeAL()
        deal = self._with_turn_rate(deal, int(percent) / 100, tokens) if percent else deal
        if kind == "args":
            return Case(deal, reward, lambda n: plain.args(scorer, prompt, n, deal))
        return self._deal(reward, partial(plain.score, scorer, prompt), deal)

    def _deal(self, reward: RewardLike, score: Scorer, method: DeAL | None = None) -> Case:
        deal = method or DeAL(weight=BOUNDED_WEIGHT)
        return Case(deal, reward, lambda tokens: self._plain.deal(score, self._prompt, tokens, deal))

    def _classifier(self, name: str, label: str, sign: int) -> tuple[RewardLike, Scorer]:
        subjects = self._subjects
        reward = RewardModel(name, label, device=subjects.engine.device, dtype=subjects.dtype)
        model: Any = AutoModelForSequenceClassification.from_pretrained(name, dtype=subjects.dtype).to(
            subjects.engine.device
        )
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        activation = (
            torch.sigmoid
            if model.config.problem_type == "multi_label_classification"
            else partial(torch.softmax, dim=-1)
        )

        def score(answers: list[list[int]]) -> list[float]:
            texts = [self._plain.decode(answer) for answer in answers]
            inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
            return list((sign * activation(model(**inputs).logits.float())[:, model.config.label2id[label]]).tolist())

        return sign * reward, score

    def _with_turn_rate(self, method: DeAL, target: float, tokens: int) -> DeAL:
        """Bisect for the weight whose turn rate is nearest."""
        (low, high), tried = WEIGHT_RANGE, {}
        for _ in range(WEIGHT_TRIALS):
            weight = float(f"{(low * high) ** 0.5:.3g}")
            trial = replace(method, weight=weight)
            options: dict[str, Any] = {"reward": self._subjects.reward, "min_tokens": tokens, "max_tokens": tokens}
            tried[trial] = turn_rate(self._subjects.steerer.generate(self._prompt, method=trial, **options))
            if abs(tried[trial] - target) <= 0.2 * target:
                break
            low, high = (weight, high) if tried[trial] < target else (low, weight)
        return min(tried, key=lambda trial: abs(tried[trial] - target))
