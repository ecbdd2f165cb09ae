"""Log-probabilities in the shapes of OpenAI's two kinds of completion."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rewardsteer.core.result import Alternative, TokenLogprob


def chat_logprobs(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    """The `logprobs` of a chat completion's choice."""
    content = [_described(token) | {"top_logprobs": [*map(_described, token.top)]} for token in tokens]
    return {"content": content, "refusal": None}


def text_logprobs(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    """The `logprobs` of a text completion's choice. Of alternatives with the same text, the likeliest stands."""
    texts = [token.text for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{each.text: each.logprob for each in reversed(token.top)} for token in tokens],
        "text_offset": list(accumulate(map(len, texts), initial=0))[:-1],
    }


def _described(token: TokenLogprob | Alternative) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
