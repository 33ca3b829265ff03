"""Supervised fine-tuning: TRL's trainer, made to share a process with chat."""

import copy
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer
from trl.kernels import chunked_logprob

from ..data.rendering import Example
from ..models import runtime
from ..models.loading import Weights
from ..schema.task import Task
from ..schema.training import Recipe
from .checkpoints import PREFIX, Checkpoints
from .progress import Recorder, require_finite

_SAME_IN_TRL = {
    "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "eval_steps", "save_steps",
    "gradient_accumulation_steps", "seed",
}  # fmt: skip


@dataclass
class Supervision:
    """How the engine watches and steers a trainer."""

    task: Task
    should_halt: Callable[[], bool]
    recorder: Recorder
    checkpoints: Checkpoints
    scratch: Path


class _Callback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, supervision: Supervision) -> None:
        self._supervision = supervision
        self._started = 0.0
        self._tokens = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_evaluate, control.should_save = args.eval_strategy != "no", False
        elif self._supervision.should_halt():
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            tokens, self._tokens = int(logs["num_tokens"]) - self._tokens, int(logs["num_tokens"])
            self._supervision.recorder.step(state.global_step, logs, tokens, time.perf_counter() - self._started)
        elif "eval_loss" in logs:
            self._supervision.recorder.evaluated(state.global_step, logs["eval_loss"])
        # Ours is in the database; the trainer would write its own whole into every checkpoint.
        state.log_history.clear()


class _Trainer(SFTTrainer):  # type: ignore[misc]
    supervision: Supervision

    def _between_batches(self) -> None:
        self.supervision.task.check()
        runtime.GLOBALS.give_way()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._between_batches()
        loss = super().training_step(*args, **kwargs)
        require_finite(float(loss), self.state.global_step + 1)
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._between_batches()
        return super().prediction_step(*args, **kwargs)

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        self.model.save_pretrained(output_dir, save_embedding_layers=False)

    def create_model_card(self, **_: Any) -> None:
        """TRL would write one at every checkpoint."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self.supervision.checkpoints.add(self.supervision.scratch / f"{PREFIX}{self.state.global_step}")
        self.supervision.recorder.log(f"Step {self.state.global_step}: saved a checkpoint.")


def _config(weights: Weights, recipe: Recipe, steps: int, validate: bool, scratch: Path) -> Any:
    class OnOneDevice(SFTConfig):  # type: ignore[misc]
        """With several GPUs, `Trainer` would take the first and spread the batch over all."""

        @property
        def device(self) -> torch.device:
            _ = self._setup_devices
            self._n_gpu = int(weights.device.type == "cuda")
            return weights.device

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(weights.device)
    config = OnOneDevice(
        output_dir=str(scratch),
        **recipe.model_dump(include=_SAME_IN_TRL),
        max_steps=steps,
        per_device_train_batch_size=recipe.batch,
        per_device_eval_batch_size=recipe.batch,
        eval_strategy="steps" if validate else "no",
        activation_checkpointing=bool(recipe.gradient_checkpointing),
        use_cpu=weights.device.type == "cpu",
        bf16=weights.dtype == torch.bfloat16,
        fp16=weights.dtype == torch.float16,
        # The rows are already tokens with labels.
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        pad_to_multiple_of=None,
        logging_steps=1,
        logging_nan_inf_filter=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    if weights.device.type == "cuda":
        torch.cuda.set_device(weights.device)
    return config


def _dataset(examples: list[Example]) -> Any:
    return Dataset.from_dict({"input_ids": [e.input_ids for e in examples], "labels": [e.labels for e in examples]})


def build_trainer(
    model: Any,
    weights: Weights,
    tokenizer: Any,
    recipe: Recipe,
    steps: int,
    data: tuple[list[Example], list[Example]],
    supervision: Supervision,
) -> Any:
    """Call with `GLOBALS` held, and hold it while training: building another TRL config would kill this job."""
    training, validation = data
    if weights.device.type == "cuda" and (reason := runtime.why_no_triton()):
        chunked_logprob._TRITON_AVAILABLE = False
        supervision.recorder.log(f"The loss is computed without Triton, which is slower, as {reason}.")
    masters = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
    trainer = _Trainer(
        model=model,
        args=_config(weights, recipe, steps, bool(validation), supervision.scratch),
        train_dataset=_dataset(training),
        eval_dataset=_dataset(validation) if validation else None,
        # TRL sets a pad token on it, and chat shares the original.
        processing_class=copy.deepcopy(tokenizer),
        callbacks=[_Callback(supervision)],
    )
    trainer.supervision = supervision
    trainer.remove_callback(PrinterCallback)
    # On a quantized base TRL lowers these to bfloat16, where small updates vanish and a resumed run drifts.
    for parameter, master in masters.items():
        parameter.data = master.float()
    return trainer
