"""Binds the port, loads the models and serves."""

import os
import signal
import socket

import uvicorn

from rewardsteer.config.models import progress
from rewardsteer.errors import InputError, check_integer
from rewardsteer.server.app import create_app
from rewardsteer.server.auth import is_loopback
from rewardsteer.server.config import KEY_VARIABLE, ServerConfig
from rewardsteer.server.service import Service

DRAIN_SECONDS = 300


def serve(config: ServerConfig, host: str, port: int, api_key: str | None) -> None:
    """Serve until SIGTERM or Ctrl-C. The port is bound first, so that one in use is reported at once."""
    if api_key is None and not is_loopback(host):
        raise InputError(f"Serving on {host} needs a key: set {KEY_VARIABLE}, or pass --api-key.")
    with _bind(host, port) as listener:
        load_policy = config.run.models.find_policy()
        defaults = config.run.load_rewards()
        app = create_app(Service(load_policy(), config.name, defaults, config.rules), api_key)
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        server = uvicorn.Server(settings)
        # uvicorn raises the signal again once it has drained. With this handler, the exit is then a clean one.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(settings.backlog)
        address = f"[{host}]" if ":" in host else host
        progress.info("Serving %s at http://%s:%d", config.name, address, listener.getsockname()[1])
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    check_integer("--port", port, 0, 65535)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host} port {port} ({error.strerror}): choose another.") from None
    return listener
