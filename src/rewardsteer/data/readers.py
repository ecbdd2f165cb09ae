"""Reads a user's file one record at a time."""

import csv
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from rewardsteer.core.conversation import MAX_CHARACTERS
from rewardsteer.errors import InputError, import_extra, summary

PROMPT_COLUMNS = ("prompt", "instruction", "messages")
DELIMITERS = ",;\t|"
TITLE_LINES = 20  # at most this many above a header
UTF_8 = "utf-8-sig"  # with or without a byte order mark
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
FORMATS |= {".txt": "lines", "": "lines"}
READING_FLAGS = ("--column", "--format", "--encoding")

PathLike = str | os.PathLike[str]


class Record(NamedTuple):
    """One row of a file. A row that cannot be read has a `problem`, and the others are still read."""

    line: int  # In JSON and Parquet, the place in the list.
    columns: dict[str, Any]
    problem: str | None = None


def column_key(name: str) -> str:
    """A name without its differences of case and spacing: "Max Words" is max_words."""
    return "_".join(name.casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Source:
    """A file of records, and how to read it. An error advises only those `flags` that the command has."""

    path: Path
    column: str | None = None
    format: str | None = None
    encoding: str = UTF_8
    usual_columns: Sequence[str] = PROMPT_COLUMNS
    flags: Sequence[str] = ()

    @property
    def prompt_columns(self) -> Sequence[str]:
        """The columns that may hold a row's main text, the preferred one first."""
        return self.usual_columns if self.column is None else (column_key(self.column),)

    def records(self) -> Iterator[Record]:
        """The file's records, without the empty ones."""
        kind = self.format or FORMATS.get(Path(self.path.name.lower().removesuffix(".gz")).suffix)
        if kind is None:
            advice = self._advice("give it a usual extension", "--format")
            raise InputError(f"Cannot tell the format of {self.path}: {advice}.")
        if kind not in FORMATS.values():
            raise InputError(f"Unknown format {kind!r}: choose from {', '.join(sorted(set(FORMATS.values())))}.")
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file: check its name.")
        try:
            for record in self._read(kind):
                if (
                    record.problem
                    or not all(map(is_blank, record.columns.values()))
                    or (record.columns and "json" in kind)
                ):
                    yield record
        except UnicodeError:
            advice = self._advice("save it as UTF-8", "--encoding")
            raise InputError(f"{self.path} is not {self.encoding.removesuffix('-sig')}: {advice}.") from None
        except (OSError, LookupError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self.path}: {summary(error)}") from None

    def _read(self, kind: str) -> Iterator[Record]:
        if kind == "parquet":
            yield from self._parquet()
            return
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding=self.encoding, newline="" if kind in ("csv", "tsv") else None) as file:
            if kind in ("csv", "tsv"):
                yield from self._table(file, "\t" if kind == "tsv" else ",")
            elif kind == "lines":
                yield from (self._record(number, line.strip()) for number, line in enumerate(file, 1))
            else:
                yield from self._json(file)

    def _json(self, file: IO[str]) -> Iterator[Record]:
        """One list, or one object on each line: people save both under both names."""
        start = file.read(4096).lstrip()
        file.seek(0)
        if not start.startswith("["):
            yield from (self._json_line(number, line) for number, line in enumerate(file, 1) if line.strip())
            return
        import ijson

        try:
            as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
            items = ijson.items(as_utf8, "item", use_float=True)
            yield from (self._record(number, item) for number, item in enumerate(items, 1))
        except ijson.JSONError as error:
            raise InputError(f"{self.path} is not one JSON list ({summary(error)}): mend it.") from None

    def _json_line(self, number: int, line: str) -> Record:
        try:
            return self._record(number, json.loads(line))
        except (ValueError, RecursionError) as error:
            if line.strip() == "{":
                raise InputError(f"{self.path} has an object over several lines: put the objects in a list.") from None
            return Record(
                number, {"input": line.rstrip("\n")}, f"This is not JSON ({getattr(error, 'msg', 'too deep')})."
            )

    def _record(self, number: int, value: object) -> Record:
        return Record(number, value if isinstance(value, dict) else {self.prompt_columns[0]: value})

    def _table(self, file: IO[str], usual: str) -> Iterator[Record]:
        csv.field_size_limit(MAX_CHARACTERS)
        titles, delimiter = self._find_header(file, usual)
        file.seek(0)
        rows = csv.reader(islice(file, titles, None), delimiter=delimiter, strict=True, skipinitialspace=True)
        line = titles + 1
        try:
            names = [name.strip() for name in next(rows)]
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise InputError(f"{self.path} has two columns named {repeated[0]!r}: rename one.")
            line = titles + rows.line_num + 1
            for cells in rows:
                if [cell.strip() for cell in cells] != names:  # Joined files repeat their header.
                    yield _table_row(line, names, cells, delimiter)
                line = titles + rows.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}. Close its quotes, and double those inside.") from None

    def _find_header(self, file: IO[str], usual: str) -> tuple[int, str]:
        """How many lines precede the one that names a prompt column, and what separates its names."""
        lines = list(islice(file, TITLE_LINES))
        for number, line in enumerate(lines):
            for delimiter in usual + DELIMITERS:
                if any(column_key(cell.strip(' "')) in self.prompt_columns for cell in line.strip().split(delimiter)):
                    return number, delimiter
        raise self.no_prompt_column([lines[0].strip()[:200]] if lines else [])

    def _parquet(self) -> Iterator[Record]:
        parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
        try:
            with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**20) as file:
                rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
                yield from (Record(number, row) for number, row in enumerate(rows, 1))
        except ValueError as error:
            raise InputError(f"{self.path} is not Parquet ({summary(error)}): check its format.") from None

    def no_prompt_column(self, found: Sequence[str]) -> InputError:
        """The error for a file whose columns are `found`."""
        wanted = " or ".join(self.prompt_columns)
        advice = self._advice("rename the right one", "--column")
        return InputError(
            f"{self.path} has no column named {wanted} (it has {', '.join(found) or 'nothing'}): {advice}."
        )

    def _advice(self, remedy: str, flag: str) -> str:
        return f"{remedy}, or pass {flag}" if flag in self.flags else remedy


def is_blank(value: object) -> bool:
    """Whether a cell is empty: null, NaN or only spaces."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _table_row(line: int, names: list[str], cells: list[str], delimiter: str) -> Record:
    columns = dict.fromkeys(filter(None, names), "")
    for index, cell in enumerate(cells):
        if (name := names[index] if index < len(names) else "") or cell.strip():
            columns[name or f"column_{index + 1}"] = cell.replace("\r\n", "\n")
    if any(cell.strip() for cell in cells[len(names) :]):
        return Record(line, columns, f"It has more cells than the header: put quotes around text with a {delimiter!r}.")
    return Record(line, columns)
