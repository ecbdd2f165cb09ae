"""A reward model on a server."""

from collections.abc import Sequence

from rewardsteer.backends.base import Encoded
from rewardsteer.backends.checkpoint import RewardCheckpoint
from rewardsteer.backends.remote.dialect import Dialect
from rewardsteer.core import event_loop
from rewardsteer.core.lease import CacheLease
from rewardsteer.errors import ModelError


class RemoteClassifier:
    """A `Classifier` whose logits come from a server."""

    def __init__(self, dialect: Dialect, checkpoint: RewardCheckpoint) -> None:
        self._dialect = dialect
        self._name = checkpoint.name
        self._labels = len(checkpoint.labels)
        reach = checkpoint.reach(checkpoint.skeleton())
        self.reach = reach._replace(limit=min(reach.limit, (dialect.context or reach.limit + 1) - 1))

    async def classify(self, inputs: Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        """The raw logits of each input."""
        if any(each.token_types for each in inputs):
            raise ModelError(f"{self._name} reads a pair with token types, which ids cannot carry: load it here.")
        with self._dialect.client.reading("a reward model's logits"):
            calls = (self._dialect.classify(self.reach.scored(each.tokens), lease.reward) for each in inputs)
            scores = await event_loop.together(*calls)
        if wrong := [len(logits) for logits in scores if len(logits) != self._labels]:
            served = f"the server gives {wrong[0]:,}: serve it as a classifier"
            raise ModelError(f"{self._name} has {self._labels:,} logits, and {served}.")
        return scores
