"""Fits a score head and its base to preference pairs, with TRL's reward trainer."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, PrinterCallback, ProgressCallback, set_seed
from trl.trainer.reward_config import RewardConfig
from trl.trainer.reward_trainer import RewardTrainer

from rewardsteer.backends.checkpoint import Checkpoint
from rewardsteer.errors import InputError, ModelError, SteerError, summary
from rewardsteer.rewards.formats import DIALOGUE, Format
from rewardsteer.rewards.windows import fit
from rewardsteer.training.folder import check_room
from rewardsteer.training.preferences import Preference
from rewardsteer.training.recipe import Recipe

CENTRING = 0.01  # The loss sees only differences. This keeps scores near zero, so thresholds and weights carry over.


class BaseCheckpoint(Checkpoint):
    """The language model or encoder that training starts from."""

    auto_class = AutoModelForSequenceClassification

    def _check_kind(self) -> None:
        if self._base != self.name or type(self.config) not in self.auto_class._model_mapping:
            raise ModelError(f"{self.name} cannot take a score head: start from a whole language model or encoder.")

    def load_with_head(self, dtype: torch.dtype) -> Any:
        """The model with a new head that gives one score."""
        self.config.num_labels = 1
        self.config.problem_type = None
        with self._explained(f"Cannot load {self.name!r}", "check that its files are whole and that it fits in memory"):
            return self.auto_class.from_pretrained(
                self.name, config=self.config, dtype=dtype, trust_remote_code=self._trust, ignore_mismatched_sizes=True
            )


@dataclass(frozen=True)
class Fitting:
    """One recipe applied to one base."""

    base: BaseCheckpoint
    recipe: Recipe

    @property
    def format(self) -> str:
        """How a prompt and an answer become the model's input."""
        return self.recipe.format or ("chat" if self.base.tokenizer.chat_template else DIALOGUE)

    def encode(self, preferences: list[Preference], skipped: Counter[str]) -> Dataset:
        """The pairs as the very tokens that `RewardModel` will read. Those that do not fit are counted."""
        form = Format(self.format, self.base.tokenizer, None)
        limit = min(self.recipe.max_length, self.base.context, self.base.tokenizer.model_max_length)
        rows = []
        for conversation, *answers, _ in preferences:
            chosen, rejected = (fit(form, limit, conversation, answer).windows for answer in answers)
            if len(chosen) == len(rejected) == 1:
                rows.append({"chosen_ids": list(chosen[0].tokens), "rejected_ids": list(rejected[0].tokens)})
            else:
                skipped[f"an answer does not fit in {limit:,} tokens"] += 1
        if not rows:
            raise InputError(f"No pair fits in {limit:,} tokens: raise --max-length.")
        return Dataset.from_list([row | {"length": max(map(len, row.values()))} for row in rows])

    def run(self, pairs: Dataset, folder: Path) -> None:
        """Train and save. A LoRA adapter is merged, so that the folder needs no other and any server can load it."""
        set_seed(self.recipe.seed)
        rank = self.recipe.lora
        # Small updates vanish in half precision, so weights that learn are float32.
        model = self.base.load_with_head(self.base.dtype if rank else torch.float32)
        check_room(folder, model.get_memory_footprint())
        lora = (
            LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
        )
        trainer = RewardTrainer(
            model, self._settings(folder), train_dataset=pairs, processing_class=self.base.tokenizer, peft_config=lora
        )
        for talker in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(talker)
        trainer.add_callback(_Progress)
        trainer.train()
        trained: Any = trainer.model
        trained = trained.merge_and_unload() if rank else trained
        if not all(parameter.isfinite().all() for parameter in trained.parameters()):
            raise SteerError("The training diverged: lower --learning-rate.")
        self._save(trained, folder)

    def _save(self, model: Any, folder: Path) -> None:
        Format(self.format, self.base.tokenizer, None).save(self.base.tokenizer)
        try:
            model.save_pretrained(folder)
            self.base.tokenizer.save_pretrained(folder)
        except Exception as error:  # On a full disk, safetensors and tokenizers raise no OSError.
            raise OSError(summary(error)) from error

    def _settings(self, folder: Path) -> RewardConfig:
        recipe = self.recipe
        device = self.base.engine.device
        settings = RewardConfig(
            output_dir=str(folder),
            num_train_epochs=recipe.epochs,
            per_device_train_batch_size=recipe.batch_size,
            learning_rate=recipe.rate,
            warmup_steps=0.05,
            center_rewards_coefficient=CENTRING,
            max_length=None,
            train_sampling_strategy="group_by_length",
            remove_unused_columns=False,
            pad_to_multiple_of=8,
            use_cpu=device.type == "cpu",
            bf16=self.base.dtype == torch.bfloat16,
            fp16=self.base.dtype == torch.float16,
            **_checkpointing(device.type == "cuda"),
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
            seed=recipe.seed,
        )
        settings._n_gpu = min(settings.n_gpu, 1)  # With more in sight, the trainer refuses to run.
        return settings


def _checkpointing(wanted: bool) -> dict[str, Any]:
    """The option that recomputes activations, which transformers 5.23 renamed."""
    is_renamed = "activation_checkpointing" in RewardConfig.__dataclass_fields__
    return {"activation_checkpointing" if is_renamed else "gradient_checkpointing": wanted}


class _Progress(ProgressCallback):
    """The bar alone: the usual callback also prints its log to standard output."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.mininterval = 0.2 if sys.stderr.isatty() else 10
            self.training_bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
