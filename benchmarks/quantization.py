"""Measures how far each kind of weights is from float32, on the tokens that `llama-perplexity -c 512` scores.

Usage: python benchmarks/quantization.py TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from rewardsteer.backends.checkpoint import PolicyCheckpoint
from rewardsteer.config.models import hide_loading_bars
from rewardsteer.core.tables import markdown_table

PASSAGE = 512  # tokens, of which the second half is scored
KINDS = {"bfloat16": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}


@torch.inference_mode()
def logprobs(checkpoint: PolicyCheckpoint, passages: Tensor) -> Tensor:
    """The model's distribution before each scored token."""
    model = checkpoint.load_packed()
    outputs = (model(passage[None], use_cache=False, logits_to_keep=PASSAGE // 2) for passage in passages)
    return torch.cat([output.logits[0, :-1].float().log_softmax(-1) for output in outputs])


def main() -> None:
    """Print each kind's KL divergence and perplexity."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--passages", type=int, default=4)
    arguments = parser.parse_args()
    hide_loading_bars()
    checkpoint = PolicyCheckpoint(arguments.model, device="cpu", dtype="float32")
    tokens = checkpoint.tokenizer.encode(arguments.text.read_text(encoding="utf-8"), add_special_tokens=False)
    passages = torch.tensor(tokens[: arguments.passages * PASSAGE]).view(-1, PASSAGE)
    targets = passages[:, PASSAGE // 2 + 1 :].reshape(-1, 1)
    exact = logprobs(checkpoint, passages)
    rows = []
    for kind in ("float32", *arguments.kinds):
        own = logprobs(PolicyCheckpoint(arguments.model, device="cpu", **KINDS[kind]), passages) if rows else exact
        divergences = (exact.exp() * (exact - own)).sum(-1)
        error = divergences.std() / len(divergences) ** 0.5
        rows.append(
            (kind, f"{divergences.mean():.5f} ± {error:.5f}", f"{own.gather(1, targets).mean().neg().exp():.2f}")
        )
    print(markdown_table(("weights", "KL", "perplexity"), rows))


if __name__ == "__main__":
    main()
