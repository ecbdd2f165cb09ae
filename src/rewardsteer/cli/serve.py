"""Serve an OpenAI-compatible API and a playground."""

import argparse
import os
from pathlib import Path

from rewardsteer.cli import flags
from rewardsteer.errors import import_extra
from rewardsteer.server.config import KEY_VARIABLE, OPENABLE, SERVER_SETTINGS, ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `rewardsteer serve`."""
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="named rewards, ranges for clients, limits")
    parser.add_argument("--host", default="127.0.0.1", help="anything but loopback needs a key (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which other users cannot see")
    opens = f"let clients change: {', '.join(OPENABLE)}, or all"
    parser.add_argument("--open", action="append", default=[], metavar="WHAT", help=opens)
    flags.add_flags(parser, SERVER_SETTINGS, "replies")
    flags.add_run_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Serve until a signal stops it."""
    for library in ("uvicorn", "fastapi", "prometheus_client"):
        import_extra(library, "server", "The server")
    given = flags.given(arguments) | flags.given(arguments, SERVER_SETTINGS)
    config = ServerConfig.read(arguments.config, given, arguments.open)
    from rewardsteer.server.launch import serve

    serve(config, arguments.host, arguments.port, arguments.api_key or os.environ.get(KEY_VARIABLE) or None)
