"""A cache for encoded text that is bounded by its size in memory, not by its number of entries."""

import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

V = TypeVar("V")

MAX_BYTES = 16 << 20
SECONDS = 60  # Some templates print the date.
ENTRY_BYTES = 400
TOKEN_BYTES = 40


class EncodingCache(Generic[V]):
    """Recent encodings, for any thread. One that is larger than the whole cache is not kept."""

    def __init__(self, count_tokens: Callable[[V], int]) -> None:
        from cachetools import TTLCache  # Late, because `doctor` runs without it.

        self._count_tokens = count_tokens
        self._entries: TTLCache[Hashable, tuple[V, int]] = TTLCache(MAX_BYTES, SECONDS, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Hashable, characters: int, encode: Callable[[], V]) -> V:
        """The value under `key`, which holds that many characters of text. `encode` makes it if it is not there."""
        with self._lock:
            entry = self._entries.get(key)
        if entry:
            return entry[0]
        value = encode()
        size = ENTRY_BYTES + characters + TOKEN_BYTES * self._count_tokens(value)
        if size <= MAX_BYTES:
            with self._lock:
                self._entries[key] = (value, size)
        return value
