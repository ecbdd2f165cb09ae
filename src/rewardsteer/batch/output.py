"""The output of a job: whole lines only, one process at a time, and one set of settings."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rewardsteer.batch.rows import OWN_COLUMNS
from rewardsteer.data.readers import Record, Source
from rewardsteer.errors import InputError, SteerError
from rewardsteer.request.request import random_seed

FORMAT = 1
ABSENT = -1
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # Some readers split lines at these.


def json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"


def fingerprint(columns: Mapping[str, Any]) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(columns, sort_keys=True).encode(), digest_size=7).digest())


class Output:
    """Rows are appended as they finish. The file NAME.run beside it says whose it is, and with which settings."""

    def __init__(self, path: Path, pairs: Path | None, fingerprints: "array[int]") -> None:
        """`fingerprints` has one number for each row of the input."""
        self.path, self._pairs, self._fingerprints = path.resolve(), pairs and pairs.resolve(), fingerprints
        self._manifest = self._beside(self.path, "run")
        self._pairs_name = os.path.relpath(self._pairs, self.path.parent) if self._pairs else ""
        self._offsets = array("q", [ABSENT]) * len(fingerprints)
        self._answered = bytearray(len(fingerprints))
        self.seed = 0

    @contextmanager
    def claim(self, settings: Mapping[str, Any], seed: int | None) -> Iterator[None]:
        for path in filter(None, (self.path, self._pairs)):
            if not path.parent.is_dir() or (path.exists() and not path.is_file()):
                raise InputError(f"Cannot write to {path}: name a plain file in a folder that exists.")
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0)
        try:
            with self._writing(), lock:
                known = self._read_manifest()
                self._check_ownership(known)
                whole = self._scan()
                self._adopt(known, json.loads(json.dumps(settings)), seed)
                self._tidy(whole)
                yield
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}: wait for it, or choose another.") from None

    def is_answered(self, row: int) -> bool:
        return bool(self._answered[row - 1])

    @property
    def answered(self) -> int:
        return self._answered.count(1)

    @property
    def unanswered(self) -> int:
        return self._answered.count(0)

    def pending(self, source: Source) -> Iterator[tuple[int, Record]]:
        return ((row, record) for row, record in enumerate(source.records(), 1) if not self.is_answered(row))

    def append(self, row: Mapping[str, Any]) -> None:
        with self._writing(), self.path.open("ab", buffering=0) as file:
            start, unwritten = file.tell(), json_line(row)
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except BaseException:
                file.truncate(start)
                raise
        self._offsets[row["row"] - 1], self._answered[row["row"] - 1] = start, row["error"] is None

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._lines())

    def finish(self) -> int:
        """Put the rows in the input's order, and write their pairs. Returns how many pairs there are."""
        self._rewrite()
        if self._pairs is None:
            return 0
        return self._replace(self._pairs, (json_line(row["pair"]) for row in self.rows() if row["pair"]))

    def _check_ownership(self, known: Mapping[str, Any] | None) -> None:
        if known is None and self.path.exists() and self.path.stat().st_size:
            raise InputError(f"{self.path} exists and is not a job's output: remove it, or choose another name.")
        taken = self._pairs and (self._pairs.exists() or self._pairs in (self.path, self._manifest))
        if taken and not (known and self._pairs_name in known["pairs"]):
            raise InputError(f"{self._pairs} is not this job's file of pairs: remove it, or choose another name.")

    def _adopt(self, known: Mapping[str, Any] | None, settings: dict[str, Any], seed: int | None) -> None:
        """Settings are free to change until a row has been answered."""
        earlier = known["settings"] if known and self.answered else {}
        self.seed = settings["seed"] = earlier.get("seed", random_seed()) if seed is None else seed
        if earlier:
            self._check_same(earlier, settings)
        pairs = sorted({*(known["pairs"] if known else ()), self._pairs_name} - {""})
        if (manifest := {"rewardsteer_batch": FORMAT, "settings": settings, "pairs": pairs}) != known:
            self._replace(self._manifest, [json_line(manifest)])

    def _check_same(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for name in {**before, **now}:
            if before.get(name) != now.get(name):
                change = f"--{name.replace('_', '-')} {before.get(name, 'unset')}, not {now.get(name, 'unset')}"
                raise InputError(f"{self.path} was made with other settings ({change}): choose another output.")

    def _read_manifest(self) -> dict[str, Any] | None:
        if not self._manifest.exists():
            return None
        with suppress(ValueError, TypeError, KeyError):
            known: dict[str, Any] = json.loads(self._manifest.read_bytes())
            if known["rewardsteer_batch"] <= FORMAT:
                return known
        raise InputError(f"{self._manifest} is not from this release or an earlier one: choose another output.")

    def _scan(self) -> int:
        """Find the answered rows, and return where the last whole line ends."""
        end = 0
        with self.path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") or not b'{"row": '.startswith(line[:8]):
                    self._index(number, line, end)
                    end += len(line)
        return end

    def _tidy(self, whole: int) -> None:
        """Drop a half-written last line and the failed rows, which are tried again."""
        os.truncate(self.path, whole)
        if sum(map(len, self._lines())) != whole:
            self._rewrite()

    def _index(self, number: int, line: bytes, offset: int) -> None:
        try:
            row = json.loads(line)
            index, failed = int(row["row"]) - 1, row["error"] is not None
        except (ValueError, TypeError, KeyError):
            raise InputError(f"Line {number} of {self.path} is not this job's: remove it, or choose another.") from None
        if failed:
            return
        columns = {name: value for name, value in row.items() if name not in OWN_COLUMNS}
        if not 0 <= index < len(self._fingerprints) or self._fingerprints[index] != fingerprint(columns):
            raise InputError(f"Row {index + 1} of the input is not the one in {self.path}: choose another output.")
        self._offsets[index], self._answered[index] = offset, True

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for offset in self._offsets:
                if offset != ABSENT:
                    file.seek(offset)
                    yield file.readline()

    def _rewrite(self) -> None:
        """Keep the indexed rows alone, in order."""
        starts = array("q", accumulate(map(len, self._lines()), initial=0))
        each_start = iter(starts)
        offsets = array("q", (ABSENT if offset == ABSENT else next(each_start) for offset in self._offsets))
        if offsets != self._offsets or starts[-1] != self.path.stat().st_size:
            self._replace(self.path, self._lines())
            self._offsets = offsets

    def _replace(self, path: Path, lines: Iterable[bytes]) -> int:
        """All of the new file, or all of the old."""
        draft, count = self._beside(path, "rewardsteer-draft"), 0
        try:
            with draft.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, draft)
                for line in lines:
                    file.write(line)
                    count += 1
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return count

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise
        except OSError as error:
            advice = "Mend that and run the same command again: it will resume"
            raise SteerError(f"Cannot write {self.path}: {error.strerror or error}. {advice}.") from error

    @staticmethod
    def _beside(path: Path, suffix: str) -> Path:
        return path.with_name(f"{path.name}.{suffix}")
