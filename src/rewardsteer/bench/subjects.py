"""The models under test: a policy, and a causal reward model of the same size with a seeded head."""

import platform
import sys
from functools import cached_property
from typing import Any

import psutil
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig, PreTrainedTokenizerFast

from rewardsteer.backends.base import token_backend
from rewardsteer.backends.checkpoint import PolicyCheckpoint, default_dtype, read_dtype
from rewardsteer.bench.catalogue import SHAPES
from rewardsteer.engine.device import Engine
from rewardsteer.rewards.model import RewardModel
from rewardsteer.steerer import Steerer

TEMPLATE = (
    "{% for message in messages %}<start> {{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


class Subjects:
    """Our models, and the same weights on stock transformers, which are loaded when first used and never quantised."""

    def __init__(
        self,
        model: str,
        shape: str | None,
        device: str | None,
        dtype: str | None,
        quantize: str | None = None,
        reward: str | None = None,
    ) -> None:
        self.name = shape or model
        self.random_weights = shape is not None
        self.reward_name = reward
        self.engine = Engine.on(device)
        self._checkpoint = None if shape else PolicyCheckpoint(model, None, device, dtype)
        model_type = self._checkpoint.config.model_type if self._checkpoint else "llama"
        self.plain_dtype = read_dtype(dtype) or default_dtype(self.engine.device, None, model_type)
        self.loading: dict[str, Any] = {
            "device": self.engine.device,
            "dtype": read_dtype(dtype) or default_dtype(self.engine.device, quantize, model_type),
            "quantize": quantize,
        }
        self.tokenizer: Any = self._checkpoint.tokenizer if self._checkpoint else _word_tokenizer(SHAPES[self.name][-1])
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.chat_template = self.tokenizer.chat_template or TEMPLATE
        self.steerer = Steerer(self.policy if shape else model, tokenizer=self.tokenizer, **self.loading)
        self.backend = token_backend(self.steerer.backend)

    @cached_property
    def policy(self) -> Any:
        """The stock policy."""
        return self._checkpoint.load() if self._checkpoint else self._random(AutoModelForCausalLM)

    @cached_property
    def scorer(self) -> Any:
        """The stock causal reward model."""
        if self.random_weights:
            return self._random(AutoModelForSequenceClassification)
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(
            self.name, num_labels=1, pad_token_id=self.tokenizer.pad_token_id, dtype=self.plain_dtype
        )
        return model.to(self.engine.device)

    @cached_property
    def reward(self) -> RewardModel:
        """Our side of the reward model that was named, or else of the causal one."""
        if self.reward_name:
            return RewardModel(self.reward_name, format="pair", **self.loading)
        return RewardModel(self.scorer, tokenizer=self.tokenizer, **self.loading)

    def describe(self) -> dict[str, Any]:
        """What was timed, and on what."""
        device = self.engine.device
        on_gpu = device.type == "cuda"
        return {
            "model": self.name + (" (random weights)" if self.random_weights else ""),
            "dtype": str(self.loading["dtype"]).removeprefix("torch."),
            "path": getattr(self.backend, "path", ""),
            "device": torch.cuda.get_device_name(device) if on_gpu else f"{device}, {platform.machine()}",
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "peak_gb": round((torch.cuda.max_memory_allocated(device) if on_gpu else _peak_host_bytes()) / 1e9, 2),
        }

    def _random(self, auto_class: Any) -> Any:
        keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        sizes: dict[str, Any] = dict(zip((*keys, "vocab_size"), SHAPES[self.name], strict=True))
        sizes |= {"max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        torch.manual_seed(0)
        with self.engine.device:
            return auto_class.from_config(LlamaConfig(**sizes, id2label={0: "score"}), dtype=self.plain_dtype).eval()


def _word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """One word for each id, so that text encodes back to the ids that it came from."""
    words = ["<pad>", "<start>", "<end>", "<unknown>", *(f"w{number}" for number in range(4, size))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<start>", eos_token="<end>"
    )


def _peak_host_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
