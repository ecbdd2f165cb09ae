"""The file that keeps a grader's replies, so that none is paid for twice."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rewardsteer.backends.base import ChatReply
from rewardsteer.errors import SteerError


class VerdictCache:
    """Replies by who gave them and what was asked."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS verdicts (question TEXT PRIMARY KEY, reply TEXT)")
        connection.execute("CREATE TABLE IF NOT EXISTS heirs (name TEXT PRIMARY KEY, grader TEXT)")

    def get(self, grader: str, question: Sequence[object]) -> ChatReply | None:
        """The kept reply, if there is one."""
        found = self._connection.execute("SELECT reply FROM verdicts WHERE question = ?", (_key(grader, question),))
        return ChatReply(**json.loads(row[0])) if (row := found.fetchone()) else None

    def put(self, grader: str, question: Sequence[object], reply: ChatReply) -> None:
        """Keep a reply."""
        row = (_key(grader, question), json.dumps(reply._asdict()))
        self._connection.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", row)

    def heir(self, name: str) -> str | None:
        """The one grader that may use the replies that version 0.1.0 kept under a model's name alone."""
        row = self._connection.execute("SELECT grader FROM heirs WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else None

    def set_heir(self, name: str, grader: str) -> None:
        """Give those replies to `grader`."""
        self._connection.execute("INSERT OR IGNORE INTO heirs VALUES (?, ?)", (name, grader))


@contextmanager
def open_verdicts(path: Path) -> Iterator[VerdictCache]:
    """The cache in this file, which is created if need be."""
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            yield VerdictCache(connection)
    except sqlite3.Error as error:
        raise SteerError(f"Cannot keep verdicts in {path}: {error}.") from error


def _key(grader: str, question: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps([grader, *question]).encode()).hexdigest()
