"""Finds out what kind of server a URL is, and whether its ids mean what ours do."""

from typing import Any

from rewardsteer.backends.remote.client import Client, RefusedError
from rewardsteer.backends.remote.dialect import Dialect
from rewardsteer.backends.remote.llamacpp import LlamaCpp
from rewardsteer.backends.remote.sglang import Sglang
from rewardsteer.backends.remote.vllm import Vllm
from rewardsteer.errors import ModelError

DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
PROBES = 256
FIRST_RETRIES = 2  # A wrong address should fail quickly.


async def find_dialect(client: Client, model: str) -> Dialect | None:
    """The dialect of the client's server, or None if it only chats."""
    if client.endpoint.chat_only:
        return None
    try:
        listing = await client.call(
            f"{client.endpoint.api}/models", retries=min(FIRST_RETRIES, client.endpoint.retries)
        )
    except RefusedError as error:
        if error.status in (404, 405):
            return None
        raise
    with client.reading("a list of models"):
        listed = listing if isinstance(listing, list) else listing["data"]  # Together sends a bare array.
        if not (cards := [card for card in listed if card.get("owned_by") in DIALECTS]):
            return None
        card = _card_of(model, cards, client.endpoint.url)
        base = next((each for each in cards if each["id"] == card.get("parent")), card)
        card["max_model_len"] = card.get("max_model_len") or base.get("max_model_len")
        dialect = DIALECTS[card["owned_by"]](client, card)
        await dialect.prepare()
    return dialect


async def check_tokenizer(dialect: Dialect, tokenizer: Any, model: str) -> None:
    """Raise unless the server spells a sample of ids as `tokenizer` does. Only ids travel, so that must agree."""
    regular = range(tokenizer.vocab_size - 1, -1, -max(1, tokenizer.vocab_size // PROBES))
    spelt = {token: tokenizer.decode([token]).strip() for token in regular}
    words = [token for token, text in spelt.items() if text.isascii() and text.isalnum()]
    tokens = (*words, *filter(None, [tokenizer.eos_token_id]))
    try:
        with dialect.client.reading("the text of some tokens"):
            theirs = await dialect.spell(tokens)
    except RefusedError as error:
        if error.status not in (400, 500):
            raise
        theirs = ""
    if _without_spaces(theirs) != _without_spaces(tokenizer.decode(tokens)):
        where = f"{dialect.model} at {dialect.client.endpoint.url}"
        raise ModelError(f"The tokenizer of {model} is not that of {where}: name the model that the server runs.")


def _without_spaces(text: str) -> str:
    """Decoders differ about spaces, and vLLM leaves SentencePiece's mark for one in some Mistral models' text."""
    return "".join(text.replace("\u2581", " ").split())


def _card_of(model: str, cards: list[Any], url: str) -> Any:
    """A server's one model may go by any name: the check of its tokenizer follows."""
    found = [card for key in ("id", "root") for card in cards if card.get(key) == model]
    if not found and len(cards) > 1:
        names = ", ".join(card["id"] for card in cards[:20])
        raise ModelError(f"{url} does not serve {model}: name one of {names}.")
    return (found or cards)[0]
