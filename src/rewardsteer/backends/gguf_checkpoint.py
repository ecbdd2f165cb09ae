"""A policy in one of llama.cpp's GGUF files. The `gguf` package reads it, and transformers names its parts."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast
from transformers import modeling_gguf_pytorch_utils as conversion
from transformers.utils.hub import cached_file

from rewardsteer.backends.checkpoint import PolicyCheckpoint
from rewardsteer.backends.weights import Unfilled, hollow
from rewardsteer.engine.cpu.multiplier import allocate
from rewardsteer.engine.cpu.packing import release_pages
from rewardsteer.errors import ModelError, import_extra

# In these, each of the file's tensors is one parameter, so they can be read one at a time.
ONE_TO_ONE = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
ROPE_FACTORS = "rope_freqs.weight"  # Llama 3.1's scaling, which transformers' conversion drops
# A file names one end token, and llama.cpp knows these by their spelling.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|endoftext|>")
SLAB_ROWS = 256


class GgufCheckpoint(PolicyCheckpoint):
    """A local file, or "owner/repository/file.gguf" on the hub."""

    def _find_base(self) -> str:
        self._gguf = import_extra("gguf", "gguf", "Loading a GGUF file")
        parts = self.name.split("/")
        self._path = Path(self.name)
        if not self._path.is_file():
            if self._path.is_absolute() or len(parts) < 3 or parts[0].startswith(".") or Path(parts[0]).exists():
                raise ModelError(f"There is no file {self.name}: name a GGUF file, or owner/repository/file.gguf.")
            self._path = Path(str(cached_file("/".join(parts[:2]), "/".join(parts[2:]))))
        return self.name

    def _read_config(self) -> PreTrainedConfig:
        try:
            parts = self._field("split.count")
        except (ValueError, IndexError) as error:
            raise ModelError(f"{self.name} is not a whole GGUF file: download it again.") from error
        if parts and parts > 1:
            raise ModelError(f"{self.name} is one of {parts} parts: join them with llama-gguf-split --merge.")
        config: PreTrainedConfig = AutoConfig.from_pretrained(self._path.parent, gguf_file=self._path.name)
        self._scale_rope(config)
        return config

    def _own_tokenizer(self) -> Any:
        return PreTrainedTokenizerFast.from_pretrained(self._path.parent, gguf_file=self._path.name)

    def _further_end_tokens(self) -> list[int]:
        added = self.tokenizer.get_added_vocab()
        stated = [self._field(f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom")]
        return [token for token in (*stated, *map(added.get, TURN_ENDS)) if token is not None]

    def _open(self) -> Unfilled:
        if self._field("general.architecture") not in ONE_TO_ONE:
            return super()._open()
        with torch.device("meta"):
            skeleton = self.auto_class.from_config(self.config)
        kind: Any = conversion.TENSOR_PROCESSORS.get(self._field("general.architecture"), conversion.TensorProcessor)
        processor = kind(config=self.config.to_dict())
        names = conversion.get_gguf_hf_weights_map(skeleton, processor)
        tensors = {names.get(tensor.name, tensor.name): tensor for tensor in self._reader.tensors}
        parameters = dict(skeleton.named_parameters()).keys()
        self._refuse_missing(parameters - tensors.keys())
        if unknown := tensors.keys() - parameters - {ROPE_FACTORS}:
            raise ModelError(
                f"{self.name} has a tensor {min(unknown)} that transformers would ignore: use safetensors."
            )
        model = hollow(skeleton, self.dtype)
        if ROPE_FACTORS in tensors:
            model.get_buffer("model.rotary_emb.inv_freq").div_(self._values(tensors[ROPE_FACTORS]))

        def take(name: str) -> Tensor:
            weight: Tensor = processor.process(self._values(tensors[name]), tensors[name].name).weights
            return weight

        return Unfilled(model, take)

    def _source(self) -> tuple[str, dict[str, Any]]:
        return str(self._path.parent), {"gguf_file": self._path.name}

    def _dtype_to_read(self) -> torch.dtype:
        return self.dtype

    def _values(self, tensor: Any) -> Tensor:
        """The tensor as floats. It is read a few rows at a time, and the file's pages are then let go."""
        shape = [int(size) for size in reversed(tensor.shape)]
        values = allocate(*shape, dtype=self.dtype if len(shape) > 1 else torch.float32)
        step = SLAB_ROWS if len(shape) > 1 else len(tensor.data)
        for start in range(0, len(tensor.data), step):
            part = self._gguf.dequantize(tensor.data[start : start + step], tensor.tensor_type)
            values[start : start + len(part)] = torch.tensor(part)
        release_pages(tensor.data.ctypes.data, tensor.data.nbytes)
        return values

    def _scale_rope(self, config: Any) -> None:
        """transformers reads the rotary embedding's scaling for a few architectures only."""
        prefix = f"{self._field('general.architecture')}.rope.scaling"
        kind = self._field(f"{prefix}.type")
        parameters = getattr(config, "rope_parameters", None) or {}
        parameters = parameters.get("full_attention", parameters)
        if kind in (None, "none") or parameters.get("rope_type") != "default":
            return
        if kind != "linear":
            raise ModelError(
                f"{self.name} has {kind} rotary scaling, which transformers would ignore: use safetensors."
            )
        parameters.update(rope_type=kind, factor=self._field(f"{prefix}.factor"))

    def _field(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    @cached_property
    def _reader(self) -> Any:
        return self._gguf.GGUFReader(self._path)
