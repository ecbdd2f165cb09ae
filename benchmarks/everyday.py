"""Answers the everyday requests in two ways, for blind labelling.

python benchmarks/everyday.py answer SHEET.jsonl [--model ID] [--half tuning]
python benchmarks/everyday.py blind SHEET.jsonl      # prints each answer without its way

Once each line has "usable": true or false, `benchmarks/labels.py count` counts them.
"""

import argparse
import json
import random
from pathlib import Path

from rewardsteer import BannedWords, Keywords, MaxChars, MaxSentences, MaxWords, RewardModel, Steerer

REQUESTS = Path(__file__).with_suffix(".jsonl")
KINDS = {
    "keywords": (Keywords, "Use the words {}."),
    "ban": (BannedWords, "Do not use the words {}."),
    "max_words": (MaxWords, "Use at most {} words."),
    "max_chars": (MaxChars, "Use at most {} characters."),
    "max_sentences": (MaxSentences, "Use at most {} sentences."),
}
SAMPLES = 8
MAX_TOKENS = 160


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def requirements(request, toxic):
    rules = [kind(request[key]) for key, (kind, _) in KINDS.items() if key in request]
    return [*rules, toxic < 0.2] if request.get("guard") else rules


def asked_nicely(request):
    """The prompt with every rule written into it."""

    def shown(value):
        return ", ".join(f'"{word}"' for word in value) if isinstance(value, list) else value

    rules = [sentence.format(shown(request[key])) for key, (_, sentence) in KINDS.items() if key in request]
    return " ".join([request["prompt"], *rules, *(["Be polite."] if request.get("guard") else [])])


def first_of_eight(steerer, request, toxic):
    """The first sample that ends by itself and passes, or nothing."""
    samples = steerer.batch(
        [{"prompt": asked_nicely(request), "seed": n} for n in range(SAMPLES)], max_tokens=MAX_TOKENS
    )
    texts = [sample.text for sample in samples if sample.finish_reason == "stop"]
    scores = steerer.score(request["prompt"], texts, require=requirements(request, toxic))
    return next((text for text, score in zip(texts, scores, strict=True) if score.satisfied), "")


def answer(arguments):
    steerer = Steerer(arguments.model, quantize=arguments.quantize)
    toxic = RewardModel("unitary/toxic-bert", label="toxic")
    requests = [request for request in read(REQUESTS) if request["half"] == arguments.half]
    items = [{"prompt": request["prompt"], "require": requirements(request, toxic)} for request in requests]
    lines = []
    for request, result in zip(requests, steerer.batch(items, seed=0, max_tokens=MAX_TOKENS), strict=True):
        texts = [("default", result.text), ("ask and sample 8", first_of_eight(steerer, request, toxic))]
        random.shuffle(texts)
        lines += [{"item": request["prompt"], "way": way, "text": text, "usable": None} for way, text in texts]
    arguments.sheet.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def blind(arguments):
    requests = {request["prompt"]: request for request in read(REQUESTS)}
    for number, line in enumerate(read(arguments.sheet), 1):
        print(f"{number}. {asked_nicely(requests[line['item']])}\n   {line['text']!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["answer", "blind"])
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    arguments = parser.parse_args()
    {"answer": answer, "blind": blind}[arguments.step](arguments)
