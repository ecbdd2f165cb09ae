"""Check and time this machine's fast paths, for a bug report."""

import argparse

from rewardsteer.cli.console import Status, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: the one that models would use)")


def run(arguments: argparse.Namespace) -> Status:
    """Print each finding, and fail if any did."""
    from rewardsteer.doctor import examine

    status = Status.DONE
    for finding in examine(arguments.device):
        show(str(finding))
        if not finding.passed:
            status = Status.FAILED
    return status
