"""Reads a benchmark's data from a user's files, or fetches it from its public source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rewardsteer.core.conversation import check_text
from rewardsteer.data.readers import Source, column_key, is_blank
from rewardsteer.errors import InputError, SteerError, import_extra, summary

T = TypeVar("T")
GITHUB = "https://raw.githubusercontent.com"


class Cells(dict[str, Any]):
    def first(self, *names: str) -> Any:
        for name in names:
            if not is_blank(self.get(name)):
                return self[name]
        raise InputError(f"It needs {' or '.join(names)}, and has {', '.join(self) or 'nothing'}.")

    def text(self, *names: str) -> str:
        return check_text(names[0], self.first(*names))


def read_items(source: Source, read: Callable[[Cells], T]) -> list[T]:
    items = []
    for line, columns, problem in source.records():
        try:
            if problem:
                raise InputError(problem)
            items.append(read(Cells({column_key(name): value for name, value in columns.items()})))
        except InputError as error:
            raise InputError(f"{source.path}, line {line}: {error}") from None
    if not items:
        raise InputError(f"{source.path} has no rows: give it the benchmark's data.")
    return items


def one_path(given: Sequence[Path]) -> Path:
    if len(given) > 1:
        raise InputError("This benchmark takes one --data.")
    return given[0]


def file_in(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder} has no {names[0]}: give --data the folder with the benchmark's files.")


def hub_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _fetching(f"{name} from the data set {repository}"):
        return Path(hf_hub_download(repository, name, repo_type="dataset"))


def hub_rows(repository: str, split: str) -> Iterable[Cells]:
    datasets = import_extra("datasets", "eval", "Fetching a benchmark")
    with _fetching(f"the data set {repository}"):
        return map(Cells, datasets.load_dataset(repository, split=split).to_list())


def github_file(path: str) -> Path:
    """It is cached under a name without an extension."""
    datasets = import_extra("datasets", "eval", "Fetching a benchmark")
    with _fetching(f"{GITHUB}/{path}"):
        return Path(datasets.DownloadManager().download(f"{GITHUB}/{path}"))


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, datasets and fsspec share no base class.
        raise SteerError(f"Cannot fetch {what} ({summary(error)}): download it, and pass --data.") from error
