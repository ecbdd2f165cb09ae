"""Regular expressions from clients, which must not be able to stall the server."""

import importlib
import re
import time
from typing import Any

from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.requirements.patterns import Regex

MAX_PATTERNS = 4
MAX_LENGTH = 300
MAX_COUNT = 1000
BUDGET_SECONDS = 2.0

_parser: Any = importlib.import_module("re._parser")  # Python has no public parser for its patterns.


class ClientRegex(Regex):
    """Shapes that backtrack exponentially are refused. The rest gets a time budget for the whole request."""

    match_seconds = 0.2

    def __init__(self, pattern: str) -> None:
        if len(pattern) > MAX_LENGTH:
            raise InputError(f"A pattern may have at most {MAX_LENGTH} characters.")
        try:
            _check(_parser.parse(pattern), repeated=False)
        except (re.error, ValueError, OverflowError) as error:
            raise InputError(f"The pattern {pattern[:60]!r} is not a regular expression: {error}.") from None
        super().__init__(pattern)
        self._spent = 0.0

    def _search(self, text: str, partial: bool) -> bool:
        started = time.thread_time()
        try:
            if self._spent < BUDGET_SECONDS:
                return super()._search(text, partial)
        except RewardError:
            self._spent = BUDGET_SECONDS
        finally:
            self._spent += time.thread_time() - started
        raise InputError("The pattern takes too long to match: anchor it, or use fewer repeats.")


CLIENT_KINDS = REQUIREMENT_KINDS | {"regex": REQUIREMENT_KINDS["regex"]._replace(build=ClientRegex)}


def _check(nodes: Any, repeated: bool) -> None:
    for operation, argument in nodes:
        kind = str(operation)
        if kind.endswith("REPEAT"):
            low, high, inner = argument
            if (repeated and (low != high or high > 30)) or low > MAX_COUNT:
                raise InputError("The pattern has a repeat inside a repeat, or a very long one: simplify it.")
            _check(inner, repeated or high > 1)
        elif kind == "SUBPATTERN":
            _check(argument[-1], repeated)
        elif kind == "BRANCH" and not repeated:
            for branch in argument[1]:
                _check(branch, repeated)
        elif kind not in ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "CATEGORY"):
            raise InputError("The pattern has a repeated choice, a look-around or a back-reference: simplify it.")
