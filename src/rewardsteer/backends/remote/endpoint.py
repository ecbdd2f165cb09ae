"""Where a server is, and how to treat it."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rewardsteer.errors import InputError, check_integer, check_number


@dataclass(frozen=True)
class Endpoint:
    """A server's address, key and limits.

    `timeout` is for each call. With `chat_only`, the server's chat API is used even if it takes token ids.
    """

    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600.0
    retries: int = 6
    max_requests: int | None = None
    chat_only: bool = False

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_web = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except (ValueError, AttributeError):
            is_web = False
        # These messages never quote what was given, which may hold a key.
        if not is_web:
            raise InputError("A server's URL must be like http://localhost:8000 or https://example.org/v1.")
        if parts.username is not None or parts.query or parts.fragment:
            raise InputError("A server's URL cannot hold a login or a query: give the key apart from it.")
        key = self.api_key
        if key is not None and not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
            raise InputError("The API key has characters that no key has: copy it again.")
        check_number("timeout", self.timeout, 0.001, 86_400)
        check_integer("retries", self.retries, 0, 100)
        check_integer("max_requests", 1 if self.max_requests is None else self.max_requests, 1, 65_536)

    @classmethod
    def of(cls, given: "str | Endpoint") -> "Endpoint":
        """`given` itself, or the default settings for a URL."""
        return given if isinstance(given, Endpoint) else cls(given)

    @property
    def root(self) -> str:
        """Where a server's own routes are."""
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def api(self) -> str:
        """Where its OpenAI-compatible routes are."""
        return self.url.rstrip("/") if urlsplit(self.url).path.strip("/") else f"{self.root}/v1"
