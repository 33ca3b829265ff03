"""Builds a stage's TRL trainer, on the device and in the precision of its base."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow
import torch
from datasets import Dataset
from transformers import PrinterCallback
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.kernels import chunked_logprob

from ...models import runtime
from ...models.loading import Weights
from ..evaluator import EvalSampler
from ..protocols import StageContext
from ..stage_data import StageData
from .distill import Distill
from .dpo import Dpo
from .grpo import Grpo
from .job_memory import JobMemory
from .lora import OWN, REFERENCE
from .mixin import TrainerMixin
from .sft import Sft
from .teacher import Teacher

_TRAINERS: dict[str, Any] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo, "distill": Distill}
_SAME_IN_TRL = {"learning_rate", "lr_scheduler_type", "weight_decay", "max_grad_norm", "optim", "seed"}


def _config(weights: Weights, stage_data: StageData, scratch: Path) -> Any:
    recipe, kind = stage_data.recipe, _TRAINERS[stage_data.recipe.method]

    class OnOneDevice(kind.config):  # type: ignore[misc,name-defined]
        """Keeps training on the base's device. `Trainer` would take the first GPU and spread the batch over all."""

        @property
        def device(self) -> torch.device:
            # It selects GPU 0, which would cost that card a context for every worker.
            with nullcontext() if "_setup_devices" in vars(self) else patch.object(torch.cuda, "set_device"):
                _ = self._setup_devices
            self._n_gpu = int(weights.device.type == "cuda")
            return weights.device

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(weights.device)
    config = OnOneDevice(
        output_dir=str(scratch),
        **recipe.model_dump(include=_SAME_IN_TRL),
        **kind.options(recipe),
        max_steps=stage_data.steps,
        warmup_steps=recipe.warmup(stage_data.steps),
        per_device_train_batch_size=recipe.step_batch,
        activation_checkpointing=bool(recipe.gradient_checkpointing),
        use_cpu=weights.device.type == "cpu",
        bf16=weights.dtype == torch.bfloat16,
        fp16=weights.dtype == torch.float16,
        pad_to_multiple_of=None,
        # `TrainerMixin` orders the rows, validates and saves.
        ignore_data_skip=True,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    # A mixture's routers are frozen, so a loss that balances its experts could only bend the adapter.
    config.router_aux_loss_coef = 0.0
    if weights.device.type == "cuda":
        torch.cuda.set_device(weights.device)
    return config


def build_trainer(
    model: Any,
    weights: Weights,
    context: StageContext,
    eval_sampler: EvalSampler,
    memory: JobMemory,
    teacher: Teacher | None,
) -> TrainerMixin:
    """Build the method's trainer. Hold `TORCH_STATE_LOCK` until it ends: building another TRL config would kill it."""
    masters = {name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}
    trainer: TrainerMixin = _TRAINERS[context.spec.recipe.method](
        context,
        eval_sampler=eval_sampler,
        memory=memory,
        model=model,
        args=_config(weights, context.spec.data, context.scratch),
        # TRL wants one to look at, and never trains on it.
        train_dataset=Dataset(pyarrow.table({"input_ids": [[0]]}), fingerprint="unused"),
        # TRL sets a pad token on it, and chat shares the original.
        processing_class=copy.deepcopy(context.renderer.tokenizer),
        **({"teacher": teacher} if teacher else {}),
    )
    trainer.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
    # On a quantized base TRL lowers these to bfloat16, where small updates vanish and a resumed run drifts.
    for name, master in masters.items():
        model.get_parameter(name).data = master.float()
    if REFERENCE in model.peft_config:
        _settle_reference(model, masters, context.spec.data.is_continued)
    if weights.device.type == "cuda" and runtime.why_no_triton():
        chunked_logprob._TRITON_AVAILABLE = False
    _add_gates(model, trainer.between_layers)
    if teacher:
        _add_gates(teacher.model, trainer.between_layers)
    return trainer


def _settle_reference(model: Any, masters: dict[str, torch.Tensor], is_continued: bool) -> None:
    """Freeze TRL's reference copy of the adapter in float32, or delete it if the adapter is new."""
    if not is_continued:
        # A new adapter changes nothing, so the bare base is the same and quicker.
        model.delete_adapter(REFERENCE)
        return
    for name, master in masters.items():
        frozen = model.get_parameter(name.replace(f".{OWN}.", f".{REFERENCE}.")).requires_grad_(False)
        frozen.data = master.to(torch.float32, copy=True)
    for layer in model.modules():
        if REFERENCE in getattr(layer, "lora_dropout", ()):
            layer.lora_dropout[REFERENCE] = torch.nn.Identity()


def _add_gates(model: Any, gate: Callable[[], None]) -> None:
    """Call `gate` after each layer, in the forward and the backward pass."""

    def after(_layer: Any, _inputs: Any, output: Any) -> None:
        gate()
        if (hidden := output[0] if isinstance(output, tuple) else output).requires_grad:
            hidden.register_hook(lambda _: gate())

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.register_forward_hook(after)
