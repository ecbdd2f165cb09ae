"""A backend whose every token a test decides."""

import tiny
from rewardsteer import Steerer
from rewardsteer.backends.chat import Chat

TOKENIZER = tiny.tokenizer()
END = "<|im_end|>"


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


class Scripted:
    """`script(instruction, answer_so_far, decoding)` returns text; its first `max_new` bytes come next."""

    name = "scripted"

    def __init__(self, script, context=4096, template=None):
        self.chat = Chat(TOKENIZER, context, frozenset({tiny.END}), template)
        self.script = script
        self.batches = []

    async def generate(self, rows, ticket):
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
                return tokens[: count + 2]  # A real backend runs on a little, too.
        return tokens


def steerer(script, **options):
    return Steerer.on(Scripted(script, **options))


def says(text, **options):
    """A steerer whose answer is always `text`."""
    tokens = encode(text)

    class Fixed(Scripted):
        async def generate(self, rows, ticket):
            return [self._emit(row, tokens[row.decoding.position :]) for row in rows]

    return Steerer.on(Fixed(None, **options))


def events(result, kind):
    return [event for event in result.trace if event["event"] == kind]
