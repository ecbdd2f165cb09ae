"""The command line. Nothing here imports torch before the arguments have been checked."""

import logging
import os
import sys
from collections.abc import Sequence

from rewardsteer import __version__
from rewardsteer.cli import batch, bench, doctor, evaluate, generate, score, serve, train_reward
from rewardsteer.cli.console import Parser, Status
from rewardsteer.config.models import progress
from rewardsteer.errors import InputError, SteerError

COMMANDS = (generate, batch, serve, score, evaluate, train_reward, bench, doctor)


def build_parser() -> Parser:
    """The parser of all commands."""
    parser = Parser(prog="rewardsteer", description="Steer a language model with rewards while it decodes.")
    parser.add_argument("--version", action="version", version=f"rewardsteer {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name = getattr(module, "NAME", module.__name__.rpartition(".")[2].replace("_", "-"))
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    logging.basicConfig(format="%(message)s")
    progress.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        parsed = build_parser().parse_args(arguments)
        return parsed.run(parsed) or Status.DONE
    except SteerError as error:
        print(f"rewardsteer: error: {error}", file=sys.stderr)
        return Status.BAD_INPUT if isinstance(error, InputError) else Status.FAILED
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:  # The reader left, as `head` does. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.FAILED
