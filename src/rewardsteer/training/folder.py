"""The folder of a trained reward. It loads only once it is whole, and a run that failed does not block the next."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rewardsteer.errors import InputError, SteerError

UNFINISHED = ".rewardsteer-unfinished"


def check_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but the remains of an unfinished run."""
    if folder.exists() and not (folder / UNFINISHED).is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder: remove it, or choose another name.")


def check_room(folder: Path, needed: int) -> None:
    """Refuse now, and not after hours of training, if the disk lacks room for `needed` bytes."""
    if (free := shutil.disk_usage(folder).free) < needed:
        room = f"The model needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free"
        raise SteerError(f"{room}: make room, or choose another folder.")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty place to save in, whose files move to `folder` if the block succeeds.

    It lies inside `folder`, which may be a mount point, where nothing can be renamed to it.
    """
    draft = folder / UNFINISHED / "model"
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(draft.parent / "lock", timeout=0):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                yield draft
                # Nothing loads without config.json, so it goes last.
                for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
                    path.replace(folder / path.name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except Timeout:
        raise InputError(f"Another process is training into {folder}: wait for it, or choose another.") from None
    shutil.rmtree(draft.parent)
