"""One search's view of its reward: each text is scored once."""

from collections import Counter
from collections.abc import Sequence

from rewardsteer.rewards.base import Context, Response, Reward, WeightedSum


class Objective:
    def __init__(self, reward: Reward, context: Context) -> None:
        self._sum, self._context = WeightedSum(reward.terms), context
        self._parts: dict[Response, tuple[float, ...]] = {}

    async def score(self, responses: Sequence[Response]) -> list[float]:
        if new := [response for response in dict.fromkeys(responses) if response not in self._parts]:
            self._parts.update(zip(new, await self._sum.parts(new, self._context), strict=True))
        return [self._sum.total(self._parts[response]) for response in responses]

    def parts(self, response: Response) -> dict[str, float]:
        """The unweighted scores of a response that has been scored, by name."""
        seen: Counter[str] = Counter()
        named = {}
        for reward, score in zip(self._sum.terms, self._parts[response], strict=True):
            seen[reward.name] += 1
            named[reward.name if seen[reward.name] == 1 else f"{reward.name}#{seen[reward.name]}"] = score
        return named
