"""Requirements as clients may send them: none must be able to stall the server."""

import importlib
import json
import re
import time
from collections.abc import Callable
from typing import Any

from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.json_schema import JsonSchema
from rewardsteer.rewards.requirements.patterns import BannedPattern, PatternConstraint, Regex

MAX_PATTERNS = 4
MAX_LENGTH = 300
MAX_COUNT = 1000
BUDGET_SECONDS = 2.0

_parser: Any = importlib.import_module("re._parser")  # Python has no public parser for its patterns.


class ClientPattern(PatternConstraint):
    """A short pattern in plain syntax, with a time budget for the whole request."""

    match_seconds = 0.2
    may_nest = False  # whether a repeat may hold repeats and choices, which can backtrack until the budget ends

    def __init__(self, pattern: str) -> None:
        if len(pattern) > MAX_LENGTH:
            raise InputError(f"A pattern may have at most {MAX_LENGTH} characters.")
        try:
            nodes = _parser.parse(pattern)
        except (re.error, ValueError, OverflowError) as error:
            raise InputError(f"The pattern {pattern[:60]!r} is not a regular expression: {error}.") from None
        self._check(nodes, repeated=False)
        self._spent = 0.0
        super().__init__(pattern)

    def _search(self, text: str, partial: bool) -> Any:
        started = time.thread_time()
        try:
            if self._spent < BUDGET_SECONDS:
                return super()._search(text, partial)
        except RewardError:
            self._spent = BUDGET_SECONDS
        finally:
            self._spent += time.thread_time() - started
        raise InputError("The pattern takes too long to match: anchor it, or use fewer repeats.")

    def _check(self, nodes: Any, repeated: bool) -> None:
        for operation, argument in nodes:
            kind = str(operation)
            if kind.endswith("REPEAT"):
                low, high, inner = argument
                if (repeated and (low != high or high > 30)) or low > MAX_COUNT:
                    raise InputError("The pattern has a repeat inside a repeat, or a very long one: simplify it.")
                self._check(inner, repeated or (high > 1 and not self.may_nest))
            elif kind == "SUBPATTERN":
                self._check(argument[-1], repeated)
            elif kind == "BRANCH" and not repeated:
                for branch in argument[1]:
                    self._check(branch, repeated)
            elif kind not in ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "CATEGORY"):
                raise InputError("The pattern has a repeated choice, a look-around or a back-reference: simplify it.")


class ClientRegex(ClientPattern, Regex):
    """A client's required pattern."""


class ClientBannedPattern(ClientPattern, BannedPattern):
    """A client's banned pattern. It may nest, as the usual ones for addresses and card numbers do."""

    may_nest = True


def check_client_schema(source: str) -> None:
    """Refuse the JSON of a schema that has the one keyword whose patterns are matched with no time limit."""
    if '"patternProperties"' in source:
        raise InputError("This server does not take patternProperties: use properties or additionalProperties.")


def _client_schema(schema: dict[str, Any]) -> JsonSchema:
    check_client_schema(json.dumps(schema))
    return JsonSchema(schema)


_BUILDERS: dict[str, Callable[[Any], Requirement]] = {
    "regex": ClientRegex,
    "ban_pattern": ClientBannedPattern,
    "json_schema": _client_schema,
}
CLIENT_KINDS = {key: kind._replace(build=_BUILDERS.get(key, kind.build)) for key, kind in REQUIREMENT_KINDS.items()}
