"""Other ways to put a request to the policy, for when its answers have failed."""

from contextlib import suppress

from rewardsteer.backends.base import has_template, takes_tokens
from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.limits import MaxWords
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

RESTATING = "My request once more:"
BREVITY = "Keep it short."
MAX_RESTATED = 1000  # characters; a longer request is mostly material, which would cost much to read again
TOKENS_A_STATED_WORD = 4  # Models overshoot a number of words, so this is generous.


async def wordings(search: Search, restated: bool, brief: bool) -> list[Draft]:
    """Empty answers under several wordings. Every second has the requirements rephrased, and the request `restated`."""
    conversation = search.conversation
    request = conversation.instruction
    can_be_told = has_template(search.policy) and not conversation.raw
    again = f"{RESTATING}\n\n{request}" if can_be_told and restated and len(request) <= MAX_RESTATED else ""
    word_limit = MaxWords(max(1, search.sampling.max_tokens // TOKENS_A_STATED_WORD)).instruction(conversation)
    lengths = [BREVITY, word_limit] if can_be_told and brief else [""]
    return [
        await _worded(search, [request, again if rephrased else "", length], rephrased)
        for length in lengths
        for rephrased in (False, True)
    ]


async def _worded(search: Search, parts: list[str], rephrased: bool) -> Draft:
    if any(parts[1:]):
        with suppress(InputError):  # The prompt may fit the context only as it was.
            worded = search.conversation.with_instruction("\n\n".join(filter(None, parts)))
            draft = await search.render(worded, rephrased=rephrased)
            if not takes_tokens(search.policy) or search.room(draft) >= search.room(await search.render()):
                return draft
    return await search.render(rephrased=rephrased)
