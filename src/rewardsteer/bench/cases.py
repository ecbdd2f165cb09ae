"""What each case runs: our method and reward, and the same on stock transformers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardsteer.bench.catalogue import KEYWORDS, LABELS
from rewardsteer.bench.fixed_mutation import FixedDarwin
from rewardsteer.bench.plain import KEEP, PERIOD, N, Plain, Scorer
from rewardsteer.bench.subjects import Subjects
from rewardsteer.core.result import Result
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.deal.algorithm import ARGS, BOUNDED_WEIGHT, DeAL
from rewardsteer.methods.sample import Sample
from rewardsteer.rewards.base import Response, RewardLike
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.keywords import Keywords

WEIGHT_RANGE = (1e-3, 1e3)
WEIGHT_TRIALS = 7


class Case(NamedTuple):
    """One search of ours, and its baseline."""

    method: Method
    reward: RewardLike | None
    plain: Callable[[int], object]  # takes the answer's length
    prompt: str = ""


def turn_rate(result: Result) -> float:
    """The share of a DeAL answer's tokens that leave the greedy path."""
    return sum(event["event"] == "turn" for event in result.trace) / len(result.token_ids)


class Cases:
    """Builds the cases for one prompt."""

    def __init__(self, subjects: Subjects, prompt: str) -> None:
        self._subjects = subjects
        self._prompt = prompt
        self._plain = Plain(subjects)

    def build(self, name: str, tokens: int) -> Case:
        """The case of that name, for answers of `tokens` tokens."""
        plain = self._plain
        if name == "sample":
            return Case(Sample(), None, partial(plain.generate, [plain.encode(self._prompt)]))
        if name == "deal-keywords":
            keywords = Keywords(KEYWORDS)
            return self._deal(keywords, lambda answers: [keywords.measure(Response(plain.decode(a))) for a in answers])
        if name in LABELS:
            model, label, sign = LABELS[name]
            reward = RewardModel(model, label, **self._subjects.loading)
            return self._deal(sign * reward, self._encoder_scorer(model, label, sign))
        return self._with_reward_model(name, tokens)

    def _with_reward_model(self, name: str, tokens: int) -> Case:
        plain = self._plain
        prompt = self._prompt
        reward = self._subjects.reward
        named = self._subjects.reward_name
        score = self._encoder_scorer(named) if named else partial(plain.score, prompt)
        if name == "best-of-n":
            return Case(BestOfN(N), reward, lambda n: plain.replacement(score, [prompt] * N, n, n))
        if name == "replacement":
            return Case(
                Replacement(N, PERIOD, KEEP), reward, lambda n: plain.replacement(score, [prompt] * N, n, PERIOD)
            )
        if name.startswith("darwin"):
            form = "list" if name == "darwin-list" else "rewrite"
            darwin = FixedDarwin if form == "list" or self._subjects.random_weights else Darwin
            return Case(darwin(N, 1, PERIOD, KEEP, mutation=form), reward, partial(plain.darwin, score, prompt))
        kind, _, percent = name.partition("-turns-")
        deal = ARGS() if kind == "args" else DeAL()
        deal = self._with_turn_rate(deal, int(percent) / 100, tokens) if percent else deal
        if kind == "args":
            return Case(deal, reward, lambda n: plain.args(prompt, n, deal))
        return self._deal(reward, score, deal)

    def _deal(self, reward: RewardLike, score: Scorer, method: DeAL | None = None) -> Case:
        deal = method or DeAL(weight=BOUNDED_WEIGHT)
        return Case(deal, reward, lambda tokens: self._plain.deal(score, self._prompt, tokens, deal))

    def _encoder_scorer(self, name: str, label: str | None = None, sign: int = 1) -> Scorer:
        """A label's probability for each answer or, without one, the logit of the prompt and the answer as a pair."""
        subjects = self._subjects

        @cache
        def load() -> tuple[Any, Any]:
            model = AutoModelForSequenceClassification.from_pretrained(name, dtype=subjects.plain_dtype)
            return model.to(subjects.engine.device), AutoTokenizer.from_pretrained(name)

        def score(answers: list[list[int]]) -> list[float]:
            model, tokenizer = load()
            texts = [self._plain.decode(answer) for answer in answers]
            parts = [texts] if label else [[self._prompt] * len(texts), texts]
            inputs = tokenizer(*parts, padding=True, truncation=True, return_tensors="pt").to(model.device)
            logits = model(**inputs).logits.float()
            if label is None:
                return list(logits[:, 0].tolist())
            odds = logits.sigmoid() if model.config.problem_type == "multi_label_classification" else logits.softmax(-1)
            return list((sign * odds[:, model.config.label2id[label]]).tolist())

        return score

    def _with_turn_rate(self, method: DeAL, target: float, tokens: int) -> DeAL:
        """Bisect for the weight whose turn rate is nearest."""
        low, high = WEIGHT_RANGE
        tried = {}
        for _ in range(WEIGHT_TRIALS):
            weight = float(f"{(low * high) ** 0.5:.3g}")
            trial = replace(method, weight=weight)
            options: dict[str, Any] = {"reward": self._subjects.reward, "min_tokens": tokens, "max_tokens": tokens}
            tried[trial] = turn_rate(self._subjects.steerer.generate(self._prompt, method=trial, **options))
            if abs(tried[trial] - target) <= 0.2 * target:
                break
            low, high = (weight, high) if tried[trial] < target else (low, weight)
        return min(tried, key=lambda trial: abs(tried[trial] - target))
