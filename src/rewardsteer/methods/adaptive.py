"""The default method for requirements: sample until an answer is good, and widen only while none is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rewardsteer.backends.base import takes_tokens
from rewardsteer.core import event_loop
from rewardsteer.errors import check_integer
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import MAX_BEAMS
from rewardsteer.search.detours import Detours, write_answer
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search
from rewardsteer.search.shortlist import Shortlist
from rewardsteer.search.wordings import wordings

CHUNK = 16  # tokens between looks at a round's finished answers
ENOUGH = 6  # good answers to choose from
WARMING = 0.15  # added to the temperature for each round that has failed, since more of the same would fail too
HOTTEST = 0.8  # Above this, a small model passes a check with nonsense.
USUAL_ANSWER = "This is about as long as one sentence in a usual answer of a chat model. " * 6


@dataclass(frozen=True)
class Adaptive(Method):
    """Draw answers in rounds of `n`, until one is good or `max_samples` are drawn.

    A good answer meets the requirements and has no flaw, such as a loop. Where one answer is likely to do, as under
    a guard or a ban, it is tried alone first, and it streams.
    """

    n: int = 10
    max_samples: int = 30
    name = "adaptive"
    needs_reward = False
    default_temperature = 0.5
    redraws = 0

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_BEAMS)
        check_integer("max_samples", self.max_samples, 1, 100 * MAX_BEAMS)

    def search_size(self) -> tuple[int, int]:
        return max(self._widths(0)), self.max_samples

    async def run(self, search: Search) -> Draft:
        shortlist = Shortlist(search)
        start = await search.render()
        if _one_may_do(search):
            first = await write_answer(search, start, commit=True, until=shortlist.loops)
            if await shortlist.settles_for(first) or _only_repair_can_help(search, first):
                return first
            start = await _rewound(search, first)
        for width in self._widths(shortlist.drawn):
            await _draw_round(search, await _starts(search, start, shortlist, width), shortlist)
            if shortlist.is_settled:
                break
        return await shortlist.choose()

    def _widths(self, drawn: int) -> Iterator[int]:
        """Each round brings the total to the next multiple of `n`."""
        while drawn < self.max_samples:
            total = min(self.max_samples, (drawn // self.n + 1) * self.n)
            yield total - drawn
            drawn = total


def _one_may_do(search: Search) -> bool:
    """A model seldom fits keywords or a tight limit in at its first try, and a round costs little more than a row."""
    requirements = search.requirements
    is_demanding = requirements.missing(search.conversation.prefill) or requirements.overrun(USUAL_ANSWER)
    can_be_told = bool(search.hint(search.conversation, rephrased=False))
    return search.reward is None and not (is_demanding and can_be_told)


def _only_repair_can_help(search: Search, answer: Draft) -> bool:
    """A model that cannot be told of a keyword will not bring it up in more samples either."""
    return answer.finished and bool(search.requirements.missing(answer.text)) and takes_tokens(search.policy)


async def _rewound(search: Search, answer: Draft) -> Draft:
    """The start of a failed answer that a stream may have shown."""
    floor = await search.stream.floor()
    start = search.cut(answer, floor) if floor else await search.render()
    search.stream.rewind(start.text)
    return start


async def _starts(search: Search, start: Draft, shortlist: Shortlist, count: int) -> list[Draft]:
    """Rows take turns at the wordings. Only the very first may be greedy."""
    # The policy is not told what a function or a model checks, but the request may say it.
    restated = shortlist.failed_rounds > 0 and not search.requirements.are_constraints
    starts = await wordings(search, restated, brief=shortlist.tends_to_run_out)
    if start.tokens:
        starts = [each.with_text_of(start) for each in starts]
    temperature = search.sampling.exploring_temperature
    temperature = max(temperature, min(HOTTEST, temperature + WARMING * shortlist.failed_rounds))
    branches = range(shortlist.drawn, shortlist.drawn + count)
    return [starts[branch % len(starts)].fork(branch, temperature if branch else None) for branch in branches]


async def _draw_round(search: Search, live: list[Draft], shortlist: Shortlist) -> None:
    """Grow the drafts together, dropping each as it is lost, until there are enough good ones to choose from."""
    shortlist.begin_round(len(live))
    if not takes_tokens(search.policy):
        await shortlist.add(await search.extend(live))
        return
    detours = Detours(search)

    def pauses(draft: Draft) -> bool:
        return shortlist.is_lost(draft) or detours.is_breached(draft)

    async def turned(draft: Draft) -> Draft:
        return (detours.is_breached(draft) and await detours.around(draft)) or draft

    live = [replace(draft, forbidden=frozenset()) for draft in live]
    while live and (search.reward is not None or not _is_enough(shortlist, live)):
        grown = await event_loop.together(*map(turned, await search.extend(live, CHUNK, until=pauses)))
        live = [draft for draft in grown if not (draft.finished or pauses(draft))]
        await shortlist.add([draft for draft in grown if draft.finished or pauses(draft)])


def _is_enough(shortlist: Shortlist, live: list[Draft]) -> bool:
    """The rest are not waited for once they are twice as long as a good answer, or if good ones have proved rare."""
    if not (good := shortlist.good):
        return False
    longest = max(len(draft.tokens) for draft in live)
    is_outgrown = longest > 2 * min(len(draft.tokens) for draft in good) + CHUNK
    return len(good) >= ENOUGH or is_outgrown or shortlist.rounds > 1
