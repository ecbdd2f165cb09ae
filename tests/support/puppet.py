"""A policy that wants to say one given text, behind the real sampler and its filters."""

import asyncio

import torch

from rewardsteer import Steerer
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import Usage
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence
from rewardsteer.tokenization.chat import Chat
from support import tiny
from support.scripted import TOKENIZER, encode

OPENING = encode("<|im_start|>assistant\n")


class Puppet:
    """At each position it wants that position's token of the text, and after the text, the end."""

    name = "puppet"
    path = ""
    row_cost = 0.05
    reads_in_one_pass = True

    def __init__(self, text):
        self.chat = Chat(TOKENIZER, 8192, frozenset({tiny.END}))
        self.wanted = encode(text)

    def logits(self, tokens):
        position = tokens[::-1].index(tiny.START) + 1 - len(OPENING)
        logits = -torch.arange(tiny.VOCABULARY) / 100
        logits[self.wanted[position] if position < len(self.wanted) else tiny.END] = 30
        return logits

    async def generate(self, rows, lease, usage):
        return [await self._continue(row, lease) for row in rows]

    async def _continue(self, row, lease):
        sequence = Sequence(list(row.tokens), lease, Usage(), row.decoding)
        while not sequence.append(*choose(self.logits(sequence.tokens)[None], [sequence])):
            if row.watch and row.watch(tuple(sequence.generated)):
                break
            await asyncio.sleep(0)
        return Generated(tuple(sequence.generated), tuple(sequence.logprobs))

    async def logprobs(self, continuations, lease, usage):
        return [
            [self.logits(prefix + tokens[:at]).log_softmax(0)[token].item() for at, token in enumerate(tokens)]
            for prefix, tokens in continuations
        ]


def puppet(text):
    return Steerer.on(Puppet(text))
