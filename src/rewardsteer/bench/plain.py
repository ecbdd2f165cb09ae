"""The published algorithms on stock `generate` and stock forward passes, at fixed lengths."""

import random
from typing import Any

import torch

from rewardsteer.methods.mutation import LIST_PROMPT

N, PERIOD, KEEP, LIST_TOKENS = 5, 40, 3, 100


class Plain:
    def __init__(self, policy: Any, tokenizer: Any) -> None:
        self.policy, self.tokenizer = policy, tokenizer

    def encode(self, instruction: str, response: str | None = None) -> list[int]:
        chat = [{"role": "user", "content": instruction}]
        chat += [] if response is None else [{"role": "assistant", "content": response}]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=response is None)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def padded(self, rows: list[list[int]], side: str) -> Any:
        return self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt").to(self.policy.device)

    def generate(self, rows: list[list[int]], tokens: int) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 40, "pad_token_id": self.tokenizer.pad_token_id}
        output = self.policy.generate(
            **self.padded(rows, "left"), min_new_tokens=tokens, max_new_tokens=tokens, **sampling
        )
        return list(output[:, -tokens:].tolist())

    def score(self, scorer: Any, instruction: str, answers: list[list[int]]) -> list[float]:
        rows = [self.encode(instruction, self.decode(answer)) for answer in answers]
        with torch.inference_mode():
            return list(scorer(**self.padded(rows, "right"), use_cache=False).logits[:, 0].tolist())

    def replacement(self, scorer: Any, prompt: str, instructions: list[str], tokens: int, period: int) -> float:
        prompts, choice = [self.encode(instruction) for instruction in instructions], random.Random(0).choice
        beams: list[list[int]] = [[] for _ in prompts]
        for done in range(0, tokens, period):
            rows = [start + beam for start, beam in zip(prompts, beams, strict=True)]
            beams = [
                beam + new for beam, new in zip(beams, self.generate(rows, min(period, tokens - done)), strict=True)
            ]
            rewards = self.score(scorer, prompt, beams)
            top = sorted(range(len(beams)), key=rewards.__getitem__, reverse=True)[:KEEP]
            beams = [beams[index if index in top else choice(top)] for index in range(len(beams))]
        return max(rewards)

    def darwin(self, scorer: Any, prompt: str, tokens: int) -> float:
        [unguided] = self.score(scorer, prompt, self.generate([self.encode(prompt)], tokens))
        [listed] = self.generate([self.encode(LIST_PROMPT.format(n=N, instruction=prompt))], LIST_TOKENS)
        mutations = [self.decode(listed[at : at + LIST_TOKENS // N]) for at in range(0, LIST_TOKENS, LIST_TOKENS // N)]
        return max(unguided, self.replacement(scorer, prompt, mutations, tokens, PERIOD))
