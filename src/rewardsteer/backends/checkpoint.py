"""Finds a model and checks that it is the right kind before its weights are read."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.peft_utils import find_adapter_config_file

from rewardsteer.backends import adapters
from rewardsteer.backends.base import Reach
from rewardsteer.backends.weights import Unfilled, hollow, saved_dtype, text_side
from rewardsteer.engine.cpu.packing import pack
from rewardsteer.engine.cpu.products import has_kernels
from rewardsteer.engine.device import Engine, fastest_dtype
from rewardsteer.engine.model import private_copy
from rewardsteer.errors import InputError, ModelError, SteerError, summary
from rewardsteer.tokenization.chat import Chat

DTYPES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}
DTYPES |= {"float16": "float16", "fp16": "float16"}
NO_LIMIT = 2**20


class Checkpoint:
    """A hub id, a folder or a loaded model, any of which may be a PEFT adapter."""

    auto_class: Any
    plain_architectures: ClassVar[tuple[str, ...]] = ()  # names that transformers lacks for its own layers with a head

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        quantize: str | None = None,
    ) -> None:
        self.quantize = quantize
        self.loaded: Any = model if hasattr(model, "config") and hasattr(model, "parameters") else None
        self._trust = trust_remote_code
        self._moved = device is not None or dtype is not None
        if self.loaded is not None:
            self.name: str = self.loaded.config.name_or_path or type(model).__name__
            device = device or self.loaded.device
            dtype = dtype or self.loaded.dtype
        elif isinstance(model, str | os.PathLike) and os.fspath(model).strip():
            self.name = os.path.expanduser(model)  # noqa: PTH111 - it may be a hub id
        else:
            raise InputError(f"The model must be a hub id, a folder or a loaded transformers model, not {model!r}.")
        self.engine = Engine.on(device)
        asked = read_dtype(dtype)
        if quantize:
            check_quantizable(self.engine.device, asked)
        with self._explained(
            f"Cannot find a model at {self.name!r}", "check its spelling, your network and your login"
        ):
            self._base = self.name if self.loaded is not None else self._find_base()
            self.config: PreTrainedConfig = self.loaded.config if self.loaded is not None else self._read_config()
        self.dtype = asked or default_dtype(self.engine.device, quantize, self.config.get_text_config().model_type)
        self._check_kind()
        if self.loaded is None:
            self._check_stored_quantization()
        with self._explained(f"Cannot find a tokenizer for {self.name!r}", "pass one as tokenizer="):
            named = self._read_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
            self.tokenizer = self._own_tokenizer() if named is None else named

    @property
    def context(self) -> int:
        """How many tokens the model can read."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if limit and limit > 0 else NO_LIMIT

    def load(self) -> PreTrainedModel:
        """A model with plain weights, whose modules are ours to change. Call it on the engine thread."""
        if self.loaded is not None:
            return self._copy()
        with self._explained_load():
            return self._open().filled(self.engine.device)

    def load_packed(self) -> PreTrainedModel:
        """As `load`, but on a CPU the matrices are packed for its kernels, and quantised if that was asked for."""
        if self.engine.device.type != "cpu":
            return self.load()
        with self._explained_load():
            model, take = self._open() if self.loaded is None else Unfilled(self._copy())
            pack(model, int(self.quantize.removeprefix("int")) if self.quantize else None, take)
        return model

    def _copy(self) -> PreTrainedModel:
        """The user's model, on the same memory as far as it can be."""
        model = text_side(adapters.merged(private_copy(self.loaded)))
        if model.dtype != self.dtype:  # Buffers stay: rotary frequencies need their float32.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(self.dtype)
        stays = not self._moved and model.device == self.engine.device  # It may be spread over several devices.
        return model if stays else model.to(self.engine.device)

    def _open(self) -> Unfilled:
        dtype = self._dtype_to_read()
        model, report = self._read(dtype)
        missing = set(report["missing_keys"])
        if self._base != self.name:
            model, missing = adapters.apply(model, self.name, missing)
        self._refuse_missing(missing)
        model.eval().requires_grad_(False)
        if self._stored_quantization:
            return Unfilled(text_side(model))
        weights = {name: parameter.data for name, parameter in model.named_parameters()}
        return Unfilled(text_side(model if dtype == self.dtype else hollow(model, self.dtype)), weights.pop)

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, dict[str, Any]]:
        """The model as transformers loads it, and its report of missing and unexpected weights."""
        name, options = self._source()
        try:
            model, report = self.auto_class.from_pretrained(
                name,
                **options,
                config=self.config,
                dtype=dtype,
                trust_remote_code=self._trust,
                output_loading_info=True,
            )
        except ImportError as error:
            what = f"is quantised with {self._stored_quantization}, and " if self._stored_quantization else ""
            raise ModelError(f"{self.name} {what}needs a package that is missing ({summary(error)})") from error
        return model, report

    def _source(self) -> tuple[str, dict[str, Any]]:
        """Where the weights are, and how to read them. Those that are quantised may not be movable afterwards."""
        return self._base, {"device_map": {"": self.engine.device}} if self._stored_quantization else {}

    def _dtype_to_read(self) -> torch.dtype:
        """The files' own, so that they are only mapped. But an adapter is merged in the dtype that it runs in."""
        is_plain = self._base == self.name and not self._stored_quantization
        return (saved_dtype(self.name) if is_plain else None) or self.dtype

    @property
    def _stored_quantization(self) -> str | None:
        """The method by which the checkpoint's makers quantised it, if they did."""
        parts = (self.config, self.config.get_text_config())
        settings = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
        return None if settings is None else str(dict(settings).get("quant_method", "bitsandbytes"))

    def _check_stored_quantization(self) -> None:
        method = self._stored_quantization
        if method and self.quantize:
            raise InputError(f"{self.name} is quantised already, with {method}: leave out quantize.")
        if method and not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):  # It would be ignored.
            raise ModelError(f"{self.name} is quantised with {method}, which transformers cannot read: use another.")

    def _refuse_missing(self, missing: set[str]) -> None:
        if missing:
            raise ModelError(f"{self.name} has no weights for {min(missing)}, which would be random: use another.")

    def _explained_load(self) -> AbstractContextManager[None]:
        return self._explained(
            f"Cannot load {self.name!r}", "check that its files are whole and that it fits in memory"
        )

    def _check_kind(self) -> None:
        raise NotImplementedError

    @property
    def _architecture(self) -> str:
        if self.loaded is not None:
            return type(adapters.unwrapped(self.loaded)).__name__
        return (self.config.architectures or [""])[0]

    def _find_base(self) -> str:
        """Where the whole model is: under this name, or under its base's if this is an adapter."""
        if is_gguf(self.name):
            raise ModelError(f"{self.name} is a GGUF file, which loads only as a policy: use its safetensors.")
        return self.name if find_adapter_config_file(self.name) is None else adapters.base_of(self.name)

    def _read_config(self) -> PreTrainedConfig:
        if Path(self._base).is_dir() and not Path(self._base, "config.json").exists():
            raise ModelError(f"The folder {self._base} has no config.json: name one that save_pretrained wrote.")
        config: PreTrainedConfig = AutoConfig.from_pretrained(self._base, trust_remote_code=self._trust)
        names = [name for name in config.architectures or () if name not in self.plain_architectures]
        custom = [name for name in names if not hasattr(transformers, name)]
        if custom and not (self._trust and self.auto_class.__name__ in getattr(config, "auto_map", {})):
            advice = "if it ships code that you trust, set trust_remote_code"
            if self._trust:
                advice = f"its own code offers no {self.auto_class.__name__}, so upgrade transformers or use another"
            raise ModelError(f"{self.name} is a {custom[0]}, which transformers does not have: {advice}.")
        return config

    def _own_tokenizer(self) -> Any:
        """An adapter need not have one of its own."""
        if self.loaded is not None and not self.config.name_or_path:
            raise FileNotFoundError("the model was not loaded from anywhere")
        uses_base = self._base != self.name and not adapters.has_tokenizer(self.name)
        return self._read_tokenizer(self._base if uses_base else self.name)

    def _read_tokenizer(self, name: str | os.PathLike[str]) -> Any:
        # mistral-common's wrapper, which transformers prefers where it is installed, hides the vocabulary.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=self._trust, mistral_format=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # Without its files, a tokenizer loads empty.
            raise FileNotFoundError("it has no tokenizer files")
        return tokenizer

    @staticmethod
    @contextmanager
    def _explained(what: str, advice: str) -> Iterator[None]:
        try:
            yield
        except SteerError:
            raise
        except Exception as error:  # The hub, safetensors and transformers share no base class.
            raise ModelError(f"{what}: {advice} ({summary(error)})") from error


class PolicyCheckpoint(Checkpoint):
    """A causal language model."""

    auto_class: Any = transformers.AutoModelForCausalLM

    def chat(self, template: str | None = None, context: int | None = None) -> Chat:
        """How to talk to the model. A `template` or a `context` that is given replaces its own."""
        return Chat(self.tokenizer, context or self.context, self._end_tokens(), template)

    def _check_kind(self) -> None:
        generates = self._architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        if self.config.is_encoder_decoder or (self._architecture and not generates):
            raise ModelError(f"{self.name} is a {self._architecture}, not a causal language model: use a chat model.")
        kind = type(self.config)
        if (
            kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            self.auto_class = transformers.AutoModelForImageTextToText

    def _end_tokens(self) -> frozenset[int]:
        stated = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, self.config.get_text_config())]
        listed = [item if isinstance(item, list) else [item] for item in (*stated, self._further_end_tokens())]
        size = self.config.get_text_config().vocab_size
        return frozenset(token for tokens in listed for token in tokens if token is not None and token < size)

    def _further_end_tokens(self) -> list[int] | int | None:
        settings = getattr(self.loaded, "generation_config", None)
        if self.loaded is None:
            with suppress(OSError):  # The file is optional.
                settings = GenerationConfig.from_pretrained(self._base)
        return getattr(settings, "eos_token_id", None)


class RewardCheckpoint(Checkpoint):
    """A model with a trained head that scores or classifies a text."""

    auto_class = transformers.AutoModelForSequenceClassification
    scores_steps = False  # whether it is a process reward model

    @property
    def labels(self) -> list[str]:
        """The names of its logits, in order."""
        return [label for _, label in sorted((self.config.id2label or {}).items())]

    def skeleton(self) -> PreTrainedModel:
        """The model's modules, without weights."""
        with torch.device("meta"):
            model: PreTrainedModel = self.auto_class.from_config(self.config, trust_remote_code=self._trust)
        return model

    def reach(self, model: PreTrainedModel) -> Reach:
        """How `model`, which may be the skeleton, reads its input."""
        causal = hasattr(model, "score")
        pad = getattr(self.config.get_text_config(), "pad_token_id", None)
        return Reach(causal, self.context if causal else self._encoder_limit(model), pad)

    def _encoder_limit(self, model: PreTrainedModel) -> int:
        positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if positions is None:
            return min(self.context, int(self.tokenizer.model_max_length))
        return self.context - (0 if positions.padding_idx is None else positions.padding_idx + 1)  # as RoBERTa counts

    def _check_kind(self) -> None:
        if self._architecture.endswith("ForSequenceClassification") or (self._trust and self._base == self.name):
            return
        if self._base == self.name:
            kind = f"a {self._architecture or 'model'} with no trained score head"
            raise ModelError(f"{self.name} is {kind}, so it cannot be a reward: use a reward model or a classifier.")
        self.config.num_labels = adapters.head_size(self.name)


def is_gguf(model: object) -> bool:
    """Whether a model is named as a GGUF file."""
    return isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".gguf")


def check_quantizable(device: torch.device, dtype: torch.dtype | None) -> None:
    """Refuse to quantise where the integer kernels cannot run."""
    if device.type != "cpu":
        raise InputError(f"quantize runs on CPU kernels, not on {device}: leave it out, or set the device to cpu.")
    if not has_kernels():
        raise InputError("quantize needs our CPU kernels, which run on Linux with llvmlite: leave it out here.")
    if dtype == torch.float16:
        raise InputError("quantize does not compute in float16: set the dtype to bfloat16 or float32.")


def default_dtype(device: torch.device, quantize: str | None, model_type: str = "") -> torch.dtype:
    """The dtype where none is asked for. Activations in bfloat16 would lose more than 8-bit weights do."""
    return torch.float32 if quantize == "int8" else fastest_dtype(device, model_type)


def read_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """The dtype that a user named. None leaves the choice to us."""
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).lower().removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}: use float32, bfloat16 or float16.")
    resolved: torch.dtype = getattr(torch, DTYPES[name])
    return resolved
