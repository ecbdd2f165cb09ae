"""Serve an OpenAI-compatible API and a playground."""

import argparse
import os
import signal
import socket
from pathlib import Path

from rewardsteer.cli import config, models, steering
from rewardsteer.cli.console import say
from rewardsteer.errors import InputError, check_integer, import_extra
from rewardsteer.request.request import Request
from rewardsteer.server.rules import is_loopback

KEY_VARIABLE = "REWARDSTEER_API_KEY"
DRAIN_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="named rewards, ranges for clients, limits")
    parser.add_argument("--host", default="127.0.0.1", help="anything but loopback needs a key (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which other users cannot see")
    parser.add_argument("--served-name", metavar="NAME", help="the model's name for clients (default: --model)")
    parser.add_argument("--refusal", metavar="TEXT", help="the reply when a requirement is not met")
    parser.add_argument(
        "--open",
        action="append",
        default=[],
        metavar="WHAT",
        help="let clients change: methods, weights, requirements, principles, prefill, trace, or all",
    )
    steering.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    uvicorn, *_ = (import_extra(name, "server", "The server") for name in ("uvicorn", "fastapi", "prometheus_client"))
    options, rules = config.read(arguments)
    given = options.unloaded().options()
    Request.parse("?", given if rules.is_set else given | {"method": None})
    key = arguments.api_key or os.environ.get(KEY_VARIABLE) or None
    if key is None and not is_loopback(arguments.host):
        raise InputError(f"Serving on {arguments.host} needs a key: set {KEY_VARIABLE}, or pass --api-key.")
    with _bind(arguments.host, arguments.port) as listener:
        from rewardsteer.server.app import create_app
        from rewardsteer.server.service import Service

        load_policy, defaults = models.find_policy(arguments), options.load()
        service = Service(load_policy(), arguments.served_name or models.policy_name(arguments), defaults, rules)
        settings = uvicorn.Config(
            create_app(service, key), log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS
        )
        server = uvicorn.Server(settings)
        # uvicorn raises the signal again once it has drained. With this handler, the exit is then a clean one.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(settings.backlog)
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        say(f"Serving {service.name} at http://{host}:{listener.getsockname()[1]}")
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once."""
    check_integer("--port", port, 0, 65535)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host} port {port} ({error.strerror}): choose another.") from None
    return listener
