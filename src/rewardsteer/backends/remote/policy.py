"""A policy on a server that takes token ids."""

from collections import defaultdict
from collections.abc import Sequence

from rewardsteer.backends.base import Continuation, Row
from rewardsteer.backends.remote.dialect import Dialect
from rewardsteer.backends.remote.row import RemoteRow
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.chat import Chat


class RemotePolicy:
    """A `Backend` that turns rows into a server's calls."""

    path = ""
    reads_in_one_pass = False

    def __init__(self, dialect: Dialect, chat: Chat) -> None:
        self.chat = chat
        self.name = dialect.name
        self.row_cost = dialect.row_cost
        self._dialect = dialect

    async def generate(self, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        """The new tokens of each row. The rows' calls go out together."""
        with self._dialect.client.reading("tokens and their log-probabilities"):
            return await event_loop.together(*(RemoteRow(self._dialect, row, usage).run() for row in rows))

    async def logprobs(
        self, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        """The log-probability of each given token, from one call for each distinct text that comes before one."""
        wanted: defaultdict[Tokens, set[int]] = defaultdict(set)
        for prefix, tokens in continuations:
            for at, token in enumerate(tokens):
                wanted[prefix + tokens[:at]].add(token)
        calls = (self._dialect.next_logprobs(start, 1, tuple(sorted(named)), usage) for start, named in wanted.items())
        with self._dialect.client.reading("log-probabilities"):
            found = dict(zip(wanted, await event_loop.together(*calls), strict=True))
            return [
                [found[prefix + tokens[:at]][token] for at, token in enumerate(tokens)]
                for prefix, tokens in continuations
            ]
