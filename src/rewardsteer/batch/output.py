"""The output of a job: whole lines only, one process at a time, and one set of settings."""

import json
import os
from array import array
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rewardsteer.batch.input import fingerprint, plain
from rewardsteer.batch.manifest import Manifest
from rewardsteer.batch.work import Done
from rewardsteer.data.writing import json_line, replace_file
from rewardsteer.errors import InputError, SteerError

ABSENT = -1


class Output:
    """A JSONL file whose rows are appended as they finish. Its manifest says whose it is, and with which settings."""

    manifest: Manifest  # Once it is claimed: the one that the job began with.

    def __init__(self, path: Path, fingerprints: Sequence[int], exports: Sequence[Path] = ()) -> None:
        """`fingerprints` has one number for each row of the input. `exports` are the job's other files."""
        self.path = path.resolve()
        self._fingerprints = fingerprints
        self._exports = [each.resolve() for each in exports]
        self._manifest_path = manifest_path(self.path)
        self._offsets = array("q", [ABSENT]) * len(fingerprints)
        self._answered = bytearray(len(fingerprints))

    @contextmanager
    def claim(self, today: Manifest) -> Iterator[None]:
        """Lock the file and find its answered rows, provided that it is new or belongs to the same job."""
        for path in (self.path, *self._exports):
            if not path.parent.is_dir() or (path.exists() and not path.is_file()):
                raise InputError(f"Cannot write to {path}: name a plain file in a folder that exists.")
        try:
            with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0):
                stored = Manifest.read(self._manifest_path)
                self._check_ownership(stored, today.kind)
                whole = self._scan((stored or today).fields)
                self._adopt(stored, today)
                self._tidy(whole)
                yield
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}: wait for it, or choose another.") from None
        except OSError as error:
            advice = "Mend that and run the same command again: it will resume"
            raise SteerError(f"Cannot write {self.path}: {error.strerror or error}. {advice}.") from error

    def is_answered(self, row: int) -> bool:
        """Whether this row is done, and without an error."""
        return bool(self._answered[row - 1])

    @property
    def answered(self) -> int:
        """How many rows are done."""
        return self._answered.count(1)

    @property
    def unanswered(self) -> int:
        """How many rows are still to do."""
        return self._answered.count(0)

    def append(self, done: Done) -> None:
        """Write a row: its place in the input, the input's columns and the job's fields."""
        row, record, fields = done
        columns = plain(renamed(record.columns, ("row", "line", *self.manifest.fields)))
        added = {name: fields.get(name) for name in self.manifest.fields}
        unwritten = json_line({"row": row, "line": record.line, **columns, **added})
        with self.path.open("ab", buffering=0) as file:
            start = file.tell()
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except BaseException:
                file.truncate(start)
                raise
        self._offsets[row - 1] = start
        self._answered[row - 1] = fields["error"] is None

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows that are written, in the input's order."""
        return map(json.loads, self._lines())

    def sort(self) -> None:
        """Put the file in the input's order, and drop the lines that are not among `rows`."""
        starts = array("q", accumulate(map(len, self._lines()), initial=0))
        each_start = iter(starts)
        offsets = array("q", (ABSENT if offset == ABSENT else next(each_start) for offset in self._offsets))
        if offsets != self._offsets or starts[-1] != self.path.stat().st_size:
            replace_file(self.path, self._lines())
            self._offsets = offsets

    def _check_ownership(self, stored: Manifest | None, kind: str) -> None:
        if stored is None and self.path.exists() and self.path.stat().st_size:
            raise InputError(f"{self.path} exists and is not a job's output: remove it, or choose another name.")
        if stored and stored.kind != kind and self.path.exists():
            raise InputError(f"{self.path} holds {stored.kind}, not {kind}: choose another output.")
        for path in self._exports:
            is_foreign = path.exists() and not (stored and self._relative(path) in stored.exports)
            if is_foreign or [self.path, self._manifest_path, *self._exports].count(path) > 1:
                raise InputError(f"{path} is not this job's to write: remove it, or choose another name.")

    def _adopt(self, stored: Manifest | None, today: Manifest) -> None:
        """Settle on a manifest. Settings are free to change until a row has been answered."""
        manifest = today.seeded()
        if stored and self.answered:
            today = today.seeded(stored.settings["seed"])
            if change := stored.difference(today, allowed=[*stored.outdated_defaults(today)]):
                raise InputError(f"{self.path} was made with other settings ({change}): choose another output.")
            manifest = stored
        exports = sorted({*(stored.exports if stored else ()), *map(self._relative, self._exports)})
        self.manifest = replace(manifest, exports=exports)
        if self.manifest != stored:
            self.manifest.write(self._manifest_path)

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self.path.parent)

    def _scan(self, fields: Sequence[str]) -> int:
        """Find the answered rows, and return where the last whole line ends."""
        own = {"row", "line", *fields}
        end = 0
        with self.path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") or not b'{"row": '.startswith(line[:8]):
                    self._index(number, line, end, own)
                    end += len(line)
        return end

    def _tidy(self, whole: int) -> None:
        """Drop a half-written last line and the failed rows, which are tried again."""
        os.truncate(self.path, whole)
        if sum(map(len, self._lines())) != whole:
            self.sort()

    def _index(self, number: int, line: bytes, offset: int, own: Container[str]) -> None:
        try:
            row = json.loads(line)
            index = int(row["row"]) - 1
            if row["error"] is not None:
                return
        except (ValueError, TypeError, KeyError):
            raise InputError(f"Line {number} of {self.path} is not this job's: remove it, or choose another.") from None
        columns = {name: value for name, value in row.items() if name not in own}
        if not 0 <= index < len(self._fingerprints) or self._fingerprints[index] != fingerprint(columns):
            raise InputError(f"Row {index + 1} of the input is not the one in {self.path}: choose another output.")
        self._offsets[index] = offset
        self._answered[index] = True

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for offset in self._offsets:
                if offset != ABSENT:
                    file.seek(offset)
                    yield file.readline()


def manifest_path(output: Path) -> Path:
    """Where an output's manifest is."""
    return output.with_name(f"{output.name}.run")


def renamed(columns: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """The columns, with the prefix input_ before each name that is taken, so that both survive."""
    kept = {}
    for name, value in columns.items():
        free = name
        while free in taken or free in kept or (free != name and free in columns):
            free = f"input_{free}"
        kept[free] = value
    return kept
