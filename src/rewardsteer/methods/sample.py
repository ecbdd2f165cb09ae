"""One unguided answer."""

from dataclasses import dataclass

from rewardsteer.methods.base import Method
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search


@dataclass(frozen=True)
class Sample(Method):
    name = "sample"
    needs_reward = False

    async def run(self, search: Search) -> Draft:
        [answer] = await search.extend([await search.render()], commit=True)
        return answer
