"""The flags that say how to read a file of prompts."""

import argparse
from typing import Any

from rewardsteer.data.readers import FORMATS, UTF_8


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """Declare --column, --format and --encoding."""
    parser.add_argument(
        "--column", metavar="NAME", help="the prompts' column (default: prompt, instruction or messages)"
    )
    parser.add_argument("--format", choices=sorted(set(FORMATS.values())), help="default: by the file's extension")
    parser.add_argument("--encoding", default=UTF_8, metavar="NAME", help="default: UTF-8")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Their values, as keywords."""
    return {"column": arguments.column, "format": arguments.format, "encoding": arguments.encoding}
