"""Writes JSON lines, and replaces files so that a full disk or a kill leaves them whole."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # Some readers split lines at these.


def json_line(value: object) -> bytes:
    """One line of a JSONL file, in UTF-8."""
    return json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"


def replace_file(path: Path, lines: Iterable[bytes]) -> int:
    """Write `lines` as the file, and return their number. Whatever happens, it holds all the new or all the old."""
    draft = path.with_name(f"{path.name}.rewardsteer-draft")
    count = 0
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


def write_json(path: Path, value: object) -> None:
    """Replace the file with `value` as indented JSON."""
    replace_file(path, [json.dumps(value, indent=2).encode(), b"\n"])
