"""A backend whose every token a test decides."""

import math
import random

from rewardsteer import Steerer
from rewardsteer.core.decoding import Generated, Logprobs
from rewardsteer.tokenization.chat import Chat
from support import tiny

TOKENIZER = tiny.tokenizer()
END = "<|im_end|>"


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


class Scripted:
    """`script(instruction, answer_so_far, decoding)` returns text; its first `max_new` bytes come next."""

    name, row_cost, reads_in_one_pass = "scripted", 0.05, False
    path = ""

    def __init__(self, script, context=4096, template=None):
        self.chat = Chat(TOKENIZER, context, frozenset({tiny.END}), template)
        self.script = script
        self.batches = []

    async def generate(self, rows, lease, usage):
        self.batches.append([(*self._split(row.tokens), row.decoding) for row in rows])
        return [self._emit(row, encode(self.script(*call))) for row, call in zip(rows, self.batches[-1], strict=True)]

    @staticmethod
    def _split(tokens):
        asked, _, answer = TOKENIZER.decode(tokens).rpartition("<|im_end|>\n<|im_start|>assistant\n")
        return asked.rpartition("<|im_start|>user\n")[2], answer

    @staticmethod
    def _emit(row, tokens):
        tokens = tuple(tokens[: row.decoding.max_new])
        for count in range(1, len(tokens) + 1):
            if row.watch and row.watch(tokens[:count]):
                return Generated(tokens[: count + 2])  # A real backend runs on a little, too.
        return Generated(tokens)


class Babbler:
    """A greedy language model whose odds are a hash of the answer so far. They are coarse, so that many tie."""

    name, reads_in_one_pass = "babbler", False
    path = ""

    def __init__(self, seed, ending, row_cost=0.05):
        self.chat = Chat(TOKENIZER, 4096, frozenset({tiny.END}))
        self.seed, self.ending, self.row_cost, self.computed, self.calls = seed, ending, row_cost, 0, 0
        self.start = len(encode("<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"))
        self.letters = encode("abcdef .")

    def odds(self, answer, may_end=True):
        rng = random.Random(hash((self.seed, *answer)))
        values = {token: -rng.randrange(12) / 4 for token in self.letters}
        values[tiny.END] = -rng.randrange(4) / 4 if rng.random() < self.ending and may_end else -math.inf
        return {t: v for t, v in sorted(values.items(), key=lambda item: (-item[1], item[0])) if v > -math.inf}

    async def generate(self, rows, lease, usage):
        self.calls += 1
        return [self._continue(row.tokens[self.start :], row.decoding) for row in rows]

    def _continue(self, answer, how):
        assert how.temperature == 0 and how.max_new > 0
        tokens, odds = (), ()
        while not tokens or not how.ends_with(len(tokens), tokens[-1]):
            values = self.odds(answer + tokens, len(tokens) >= how.min_new)
            tokens += (next(iter(values)),)
            odds += (Logprobs(dict(list(values.items())[: how.report_top]), {}),)
        self.computed += len(tokens)
        return Generated(tokens, odds)


def steerer(script, **options):
    return Steerer.on(Scripted(script, **options))


def says(text, **options):
    """A steerer whose answer is always `text`."""
    tokens = encode(text)

    class Fixed(Scripted):
        async def generate(self, rows, lease, usage):
            return [self._emit(row, tokens[row.decoding.position :]) for row in rows]

    return Steerer.on(Fixed(None, **options))


def events(result, kind):
    return [event for event in result.trace if event["event"] == kind]
