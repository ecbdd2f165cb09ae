"""The published algorithms on stock `generate` and stock forward passes, at fixed lengths."""

import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from rewardsteer.bench.subjects import Subjects
from rewardsteer.methods.darwin.mutation import LIST_PROMPT
from rewardsteer.methods.deal.algorithm import DeAL

Scorer = Callable[[list[list[int]]], list[float]]  # of answers, as the policy's tokens

N = 5
PERIOD = 40
KEEP = 3
LIST_TOKENS = 100


class Plain:
    """The baselines. They touch a stock model only when they run."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self.tokenizer = subjects.tokenizer

    @property
    def policy(self) -> Any:
        """The stock policy."""
        return self._subjects.policy

    def encode(self, instruction: str, response: str | None = None) -> list[int]:
        """A prompt, or a whole exchange, in the chat template."""
        chat = [{"role": "user", "content": instruction}]
        chat += [] if response is None else [{"role": "assistant", "content": response}]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=response is None)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: list[int]) -> str:
        """An answer's text."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def padded(self, rows: list[list[int]], side: str) -> Any:
        """The rows as one batch on the policy's device."""
        return self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt").to(self.policy.device)

    def generate(self, rows: list[list[int]], tokens: int, greedy: bool = False) -> list[list[int]]:
        """Exactly `tokens` new tokens for each row."""
        sampling: dict[str, Any] = (
            {"do_sample": False} if greedy else {"do_sample": True, "temperature": 0.7, "top_k": 40}
        )
        sampling["pad_token_id"] = self.tokenizer.pad_token_id
        output = self.policy.generate(
            **self.padded(rows, "left"), min_new_tokens=tokens, max_new_tokens=tokens, **sampling
        )
        return list(output[:, -tokens:].tolist())

    def score(self, instruction: str, answers: list[list[int]]) -> list[float]:
        """The causal reward of each answer."""
        rows = [self.encode(instruction, self.decode(answer)) for answer in answers]
        with torch.inference_mode():
            return list(self._subjects.scorer(**self.padded(rows, "right"), use_cache=False).logits[:, 0].tolist())

    def replacement(self, score: Scorer, instructions: list[str], tokens: int, period: int) -> float:
        """The best reward of beams whose worst are replaced after each period."""
        prompts = [self.encode(instruction) for instruction in instructions]
        choice = random.Random(0).choice
        beams: list[list[int]] = [[] for _ in prompts]
        for done in range(0, tokens, period):
            rows = [start + beam for start, beam in zip(prompts, beams, strict=True)]
            beams = [
                beam + new for beam, new in zip(beams, self.generate(rows, min(period, tokens - done)), strict=True)
            ]
            rewards = score(beams)
            top = sorted(range(len(beams)), key=rewards.__getitem__, reverse=True)[:KEEP]
            beams = [beams[index if index in top else choice(top)] for index in range(len(beams))]
        return max(rewards)

    def darwin(self, score: Scorer, prompt: str, tokens: int) -> float:
        """The best reward of one cycle of DARWIN."""
        [unguided] = score(self.generate([self.encode(prompt)], tokens))
        [listed] = self.generate([self.encode(LIST_PROMPT.format(n=N, instruction=prompt))], LIST_TOKENS)
        mutations = [self.decode(listed[at : at + LIST_TOKENS // N]) for at in range(0, LIST_TOKENS, LIST_TOKENS // N)]
        return max(unguided, self.replacement(score, mutations, tokens, PERIOD))

    @torch.inference_mode()
    def deal(self, score: Scorer, prompt: str, tokens: int, method: DeAL) -> list[int]:
        """DeAL's answer, with a rollout for every candidate at every position."""
        answer: list[int] = []
        for values, candidates in self._likeliest(prompt, answer, tokens, method.k):
            rollouts = [[*answer, token] for token in candidates]
            if ahead := min(method.lookahead, tokens - len(answer) - 1):
                added = self.generate([self.encode(prompt) + rollout for rollout in rollouts], ahead, greedy=True)
                rollouts = [rollout + more for rollout, more in zip(rollouts, added, strict=True)]
            answer.append(
                candidates[int((values + method.weight_for(None) * values.new_tensor(score(rollouts))).argmax())]
            )
        return answer

    @torch.inference_mode()
    def args(self, prompt: str, tokens: int, method: DeAL) -> list[int]:
        """ARGS as its authors run it: the reward reads the policy's own ids, one new token for each candidate."""
        scorer = self._subjects.scorer
        answer: list[int] = []
        cache = DynamicCache(config=scorer.config)
        device = scorer.device
        scorer(torch.tensor([self.encode(prompt)], device=device), **_cached(scorer, cache))
        best = 0
        for values, candidates in self._likeliest(prompt, answer, tokens, method.k):
            cache.reorder_cache(torch.full((method.k,), best, device=device))  # type: ignore[arg-type]
            rewards = scorer(torch.tensor(candidates, device=device)[:, None], **_cached(scorer, cache)).logits[:, 0]
            best = int((values + method.weight_for(None) * rewards).argmax())
            answer.append(candidates[best])
        return answer

    def _likeliest(self, prompt: str, answer: list[int], tokens: int, k: int) -> Iterator[tuple[Tensor, list[int]]]:
        """The top k after `answer`, which the caller extends. The policy keeps its cache."""
        cache = DynamicCache(config=self.policy.config)
        unread = self.encode(prompt)
        while len(answer) < tokens:
            inputs = torch.tensor([unread], device=self.policy.device)
            values = (
                self.policy(inputs, logits_to_keep=1, **_cached(self.policy, cache))
                .logits[0, -1]
                .float()
                .log_softmax(0)
            )
            values[self.tokenizer.eos_token_id] = -torch.inf
            values, candidates = values.topk(k)
            yield values, candidates.tolist()
            unread = answer[-1:]


def _cached(model: Any, cache: DynamicCache) -> dict[str, Any]:
    """transformers 5.27 renamed the argument."""
    return {
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache,
        "use_cache": True,
    }
