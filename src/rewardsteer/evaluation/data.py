"""Finds a benchmark's data among a user's files, or fetches it from its public source."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rewardsteer.data.cells import Cells
from rewardsteer.errors import InputError, SteerError, import_extra, summary

GITHUB = "https://raw.githubusercontent.com"


def one_path(given: Sequence[Path]) -> Path:
    """The one path of a benchmark that takes no more."""
    if len(given) > 1:
        raise InputError("This benchmark takes one --data.")
    return given[0]


def file_in(folder: Path, *names: str) -> Path:
    """The first of these files that the folder has."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder} has no {names[0]}: give --data the folder with the benchmark's files.")


def hub_file(repository: str, name: str) -> Path:
    """A file of a data set on the hub."""
    from huggingface_hub import hf_hub_download

    with _fetching(f"{name} from the data set {repository}"):
        return Path(hf_hub_download(repository, name, repo_type="dataset"))


def hub_rows(repository: str, split: str) -> Iterable[Cells]:
    """The rows of a data set on the hub."""
    datasets = import_extra("datasets", "eval", "Fetching a benchmark")
    with _fetching(f"the data set {repository}"):
        return map(Cells, datasets.load_dataset(repository, split=split).to_list())


def github_file(path: str) -> Path:
    """A file on GitHub. It is cached under a name without an extension."""
    datasets = import_extra("datasets", "eval", "Fetching a benchmark")
    with _fetching(f"{GITHUB}/{path}"):
        return Path(datasets.DownloadManager().download(f"{GITHUB}/{path}"))


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, datasets and fsspec share no base class.
        raise SteerError(f"Cannot fetch {what} ({summary(error)}): download it, and pass --data.") from error
