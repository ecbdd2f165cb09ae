"""PEFT adapters. They are merged into their base's weights, so they cost nothing while decoding."""

from types import ModuleType
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.hub import has_file

from rewardsteer.errors import ModelError, import_extra

HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def _peft() -> ModuleType:
    return import_extra("peft", "peft", "Loading an adapter")


def base_of(adapter: str) -> str:
    """The name of the model that the adapter was trained on."""
    base: str | None = _peft().PeftConfig.from_pretrained(adapter).base_model_name_or_path
    if not base:
        raise ModelError(f"The adapter {adapter} names no base model: set base_model_name_or_path in its config.")
    return base


def has_tokenizer(adapter: str) -> bool:
    """Whether the adapter was saved with a tokenizer of its own."""
    return bool(has_file(adapter, "tokenizer_config.json"))


def head_size(adapter: str) -> int:
    """The number of logits of the score head that a reward adapter brings to a base that has none."""
    for name, weight in _peft().load_peft_weights(adapter, device="cpu").items():
        if any(name.endswith(f".{head}") for head in HEADS):
            return len(weight)
    raise ModelError(f'The adapter {adapter} was saved without its score head: train it with task_type="SEQ_CLS".')


def apply(base: PreTrainedModel, adapter: str, missing: set[str]) -> tuple[PreTrainedModel, set[str]]:
    """The merged model, and which of the base's `missing` weights the adapter lacks too."""
    saved = list(_peft().load_peft_weights(adapter, device="cpu"))
    model = merged(_peft().PeftModel.from_pretrained(base, adapter, torch_device="cpu"))
    return model, {name for name in missing if not any(key.endswith(f".{name}") for key in saved)}


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model, or any other model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def merged(model: Any) -> PreTrainedModel:
    """The model with the adapters that are turned on merged into it. It changes modules, so pass a copy."""
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("Prompt-learning adapters cannot be merged into their base: use a LoRA adapter.")
        _drop_disabled(model)
        for name, parameter in model.named_parameters():
            if ".base_layer." in name:  # Merging writes in place, and the memory may be the user's.
                parameter.data = parameter.data.clone()
        model = model.merge_and_unload()
    plain: PreTrainedModel = model
    return plain


def _drop_disabled(model: Any) -> None:
    """PEFT would merge these too."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if getattr(child, "disable_adapters", None) is True:
                setattr(parent, name, child.original_module if hasattr(child, "original_module") else child.base_layer)
