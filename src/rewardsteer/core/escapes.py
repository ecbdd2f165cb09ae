"""Text as a JSON parser would give it, so that an escape cannot hide a word from a ban."""

import json
import re
from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple

# A whole surrogate pair, any other code point but half of a pair, or a short escape.
_ESCAPE = re.compile(r'\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})|\\["\\/bfnrt]')


class Spelling(NamedTuple):
    """One way to read a text. `shifts` has, for each escape, the offset after it here and in the original."""

    text: str
    shifts: tuple[tuple[int, int], ...] = ()

    def origin(self, offset: int) -> int:
        """The place in the original text that an offset in this one stands for."""
        passed = bisect_right(self.shifts, offset, key=itemgetter(0))
        here, there = self.shifts[passed - 1] if passed else (0, 0)
        return offset - here + there


def spellings(text: str) -> list[Spelling]:
    """`text` as it stands and, if it has JSON's escapes, with each replaced by its character."""
    shifts = []
    saved = 0
    for escape in _ESCAPE.finditer(text):
        saved += len(escape[0]) - 1
        shifts.append((escape.end() - saved, escape.end()))
    if not shifts:
        return [Spelling(text)]
    return [Spelling(text), Spelling(_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text), tuple(shifts))]
