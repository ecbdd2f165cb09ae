"""One unguided answer."""

from dataclasses import dataclass

from rewardsteer.methods.base import Method
from rewardsteer.search.detours import write_answer
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search


@dataclass(frozen=True)
class Sample(Method):
    """One answer, with no search."""

    name = "sample"
    needs_reward = False

    async def run(self, search: Search) -> Draft:
        return await write_answer(search, await search.render(), commit=True)
