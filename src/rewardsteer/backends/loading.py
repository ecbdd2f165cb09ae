"""Finds a model here or on a server. Checks come first, and calling the result loads the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardsteer.backends.base import Classifier, Policy
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.core import event_loop
from rewardsteer.errors import InputError, ModelError, import_extra
from rewardsteer.tokenization.chat import Chat

if TYPE_CHECKING:
    import torch

    from rewardsteer.backends.checkpoint import PolicyCheckpoint, RewardCheckpoint
    from rewardsteer.backends.remote.client import Client

QUANTIZATIONS = ("int8", "int4")


class FoundPolicy(NamedTuple):
    """A policy that has passed its checks. A chat API has no `chat`."""

    chat: Chat | None
    load: Callable[[], Policy]


class FoundReward(NamedTuple):
    """A reward model that has passed its checks."""

    checkpoint: "RewardCheckpoint"
    load: Callable[[], Classifier]


@dataclass(frozen=True)
class Location:
    """Where a model is and how to load it. On a server, `model` still gives the tokenizer and the configuration."""

    model: Any
    tokenizer: Any = None
    device: "str | torch.device | None" = None
    dtype: "str | torch.dtype | None" = None
    trust_remote_code: bool = False
    base_url: str | Endpoint | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise InputError(f"Unknown quantize {self.quantize!r}: use {' or '.join(QUANTIZATIONS)}.")
        if self.quantize and self.base_url is not None:
            raise InputError("quantize applies to models in this process: leave it out for a model on a server.")

    def policy(self, chat_template: str | None = None) -> FoundPolicy:
        """Find and check the model as a policy."""
        if self.base_url is not None:
            return self._remote_policy(client_for(self.base_url), chat_template)
        from rewardsteer.backends.local import LocalPolicy

        checkpoint = _policy_kind(self.model)(
            self.model, self.tokenizer, self.device, self.dtype, self.trust_remote_code, self.quantize
        )
        chat = checkpoint.chat(chat_template)
        return FoundPolicy(chat, lambda: LocalPolicy(checkpoint, chat))

    def reward(self) -> FoundReward:
        """Find and check the model as a reward."""
        if self.base_url is not None:
            return self._remote_reward(client_for(self.base_url))
        from rewardsteer.backends.heads import HeadCheckpoint, HeadClassifier

        checkpoint = HeadCheckpoint(
            self.model, self.tokenizer, self.device, self.dtype, self.trust_remote_code, self.quantize
        )
        return FoundReward(checkpoint, lambda: HeadClassifier(checkpoint))

    def _remote_policy(self, client: "Client", chat_template: str | None) -> FoundPolicy:
        from rewardsteer.backends.remote.chat_api import ChatApi
        from rewardsteer.backends.remote.discovery import check_tokenizer, find_dialect
        from rewardsteer.backends.remote.policy import RemotePolicy

        if (dialect := event_loop.run(find_dialect(client, str(self.model)))) is None:
            if not isinstance(self.model, str) or chat_template or self.tokenizer:
                raise InputError("A chat API takes its model's name, and has its own template and tokenizer.")
            api = ChatApi(client, self.model)
            return FoundPolicy(api.chat, lambda: api)
        checkpoint = _policy_kind(self._files)(self._files, self.tokenizer, "cpu", None, self.trust_remote_code)
        event_loop.run(check_tokenizer(dialect, checkpoint.tokenizer, checkpoint.name))
        chat = checkpoint.chat(chat_template, dialect.context)
        return FoundPolicy(chat, lambda: RemotePolicy(dialect, chat))

    def _remote_reward(self, client: "Client") -> FoundReward:
        from rewardsteer.backends.checkpoint import RewardCheckpoint
        from rewardsteer.backends.remote.classifier import RemoteClassifier
        from rewardsteer.backends.remote.discovery import check_tokenizer, find_dialect

        dialect = event_loop.run(find_dialect(client, str(self.model)))
        if dialect is None or not dialect.serves_rewards:
            raise ModelError(f"{client.endpoint.url} does not serve reward models: use vLLM or SGLang.")
        checkpoint = RewardCheckpoint(self._files, self.tokenizer, "cpu", None, self.trust_remote_code)
        event_loop.run(check_tokenizer(dialect, checkpoint.tokenizer, checkpoint.name))
        return FoundReward(checkpoint, lambda: RemoteClassifier(dialect, checkpoint))

    @property
    def _files(self) -> Any:
        """A server may know the model by a name that the hub does not. Then `tokenizer` says where it is."""
        return self.tokenizer if isinstance(self.tokenizer, str) else self.model


def _policy_kind(model: object) -> "type[PolicyCheckpoint]":
    from rewardsteer.backends.checkpoint import PolicyCheckpoint, is_gguf

    if not is_gguf(model):
        return PolicyCheckpoint
    from rewardsteer.backends.gguf_checkpoint import GgufCheckpoint

    return GgufCheckpoint


def client_for(base_url: str | Endpoint) -> "Client":
    """A client of that server."""
    endpoint = Endpoint.of(base_url)
    for library in ("aiohttp", "tenacity"):
        import_extra(library, "remote", "Calling a server")
    from rewardsteer.backends.remote.client import Client

    return Client(endpoint)
