"""A repair does not settle for a full stop that the model would not have written."""

import pytest

from rewardsteer import MaxWords, Steerer
from rewardsteer.core.decoding import Generated, Logprobs
from support import scripted, tiny

RAMBLING = "An ox from the far end of the next farm came up to us"
SHORT = "No ox came."


class TwoAnswers(scripted.Babbler):
    """It prefers the rambling answer, in which a full stop after a word has the log-probability `stop`."""

    def __init__(self, stop):
        super().__init__(0, 0)
        self.stop = stop

    def next_tokens(self, tokens):
        text = scripted.TOKENIZER.decode(tokens).rpartition("assistant\n")[2]
        if text.endswith("."):
            return {tiny.END: 0.0}
        if not text:
            letters = {RAMBLING[0]: 0.0, SHORT[0]: -2.0}
        elif RAMBLING.startswith(text) and RAMBLING[len(text) :].startswith(" "):
            letters = {" ": 0.0, ".": self.stop}
        else:
            letters = {each[len(text)]: 0.0 for each in (RAMBLING, SHORT) if each.startswith(text) and each != text}
        return {scripted.encode(letter)[0]: value for letter, value in letters.items()} or {tiny.END: -99.0}

    async def generate(self, rows, lease, usage):
        return [self.greedy(row.tokens, row.decoding) for row in rows]

    def greedy(self, start, how):
        tokens, odds = (), ()
        while not tokens or not how.ends_with(len(tokens), tokens[-1]):
            top = self.next_tokens(start + tokens)
            tokens += (next(iter(top)),)
            odds += (Logprobs(top, dict.fromkeys(how.report_named, -99.0)),)
        return Generated(tokens, odds)


@pytest.mark.parametrize(("stop", "text"), [(-1.0, "An ox from the far end of the."), (-9.0, SHORT)])
def test_a_forced_ending_gives_way_to_a_new_start(stop, text):
    result = Steerer.on(TwoAnswers(stop)).generate("Who came?", method="sample", require=MaxWords(8))
    assert result.text == text
