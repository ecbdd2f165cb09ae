"""The log-probabilities of an answer's tokens, as a result gives them."""

from rewardsteer.backends.base import Row
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.result import Alternative, TokenLogprob
from rewardsteer.core.tokens import Tokens
from rewardsteer.request.guards import is_guard
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

NO_ALTERNATIVES = "top_logprobs lists no tokens under a guard, since they could spell what it forbids."
ROWS_AT_ONCE = 64  # Each holds a row of logits.


async def token_logprobs(search: Search, answer: Draft, top: int) -> list[TokenLogprob]:
    """An entry for each of the answer's tokens, with the `top` likeliest tokens in its place."""
    [values] = await search.logprobs([answer])
    if top and any(map(is_guard, search.requirements.items)):
        search.context.notes[NO_ALTERNATIVES] = None
        top = 0
    tops = await _alternatives(search, answer.tokens, top) if top else [[] for _ in answer.tokens]
    spell = search.backend.chat.tokenizer.spell
    return [
        TokenLogprob(token, spell(token) if piece is None else piece, value, piece is not None, likeliest)
        for token, piece, value, likeliest in zip(answer.tokens, _pieces(search, answer), values, tops, strict=True)
    ]


def _pieces(search: Search, answer: Draft) -> list[str | None]:
    """What each token adds to the answer's text, or None for a token outside it."""
    chat = search.backend.chat
    reading = chat.read(answer.prompt, ())
    pieces: list[str | None] = []
    for count in range(1, len(answer.tokens) + 1):
        start = len(reading.text)
        reading = chat.read(answer.prompt, answer.tokens[:count], reading)
        piece = answer.text[start : len(reading.text)]
        is_within = count > answer.answer_start and start < len(answer.text)
        pieces.append(piece if piece or is_within else None)
    return pieces


async def _alternatives(search: Search, tokens: Tokens, top: int) -> list[list[Alternative]]:
    prompt = (await search.render(sampling=search.sampling)).prompt.tokens
    spell = search.backend.chat.tokenizer.spell
    lease = search.context.lease
    found = []
    for first in range(0, len(tokens), ROWS_AT_ONCE):
        places = range(first, min(first + ROWS_AT_ONCE, len(tokens)))
        rows = [Row(prompt + tokens[:at], Decoding(max_new=1, report_top=top)) for at in places]
        found += [step.logprobs[0].top for step in await search.backend.generate(rows, lease, lease.policy)]
    return [[Alternative(token, spell(token), value) for token, value in each.items()] for each in found]
