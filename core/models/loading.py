"""Load a base's weights onto its devices, quantized and laid out for serving."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.logging import set_tqdm_hook

from ..common.errors import DamagedError, DoesNotFitError, UnavailableError
from ..common.operation import OperationContext
from ..hardware.system import CPU, has_fast_bf16
from ..schema.settings import Settings
from . import cpu_layout, experts, merge_projections, runtime
from .architectures import why_not_known
from .bases import Base
from .pretrained import explaining_failure, load_config, load_for_text
from .quantizer import quantization_options
from .sharing import device_bytes


@dataclass(eq=False)
class Weights:
    """A loaded base. `model` is never run or changed: each user makes its own with `share_weights`."""

    model: Any
    device: torch.device
    dtype: torch.dtype
    device_bytes: dict[torch.device, int]
    unpacked_bytes: int
    """What a trainer's or PEFT's own layout of the weights adds; 0 where they share this one."""
    notes: list[str]
    tuned: bool
    why_no_kernels: str | None

    @property
    def bytes(self) -> int:
        return sum(self.device_bytes.values())

    @property
    def is_spread(self) -> bool:
        return sum(device.type == "cuda" for device in self.device_bytes) > 1

    def bytes_on(self, device_id: str) -> int:
        return self.device_bytes.get(torch_device(device_id), 0)


def torch_device(device: str) -> torch.device:
    """Return torch's device for an id. CUDA and NVML number GPUs differently, so they are matched by UUID."""
    if device == CPU:
        return torch.device("cpu")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if str(torch.cuda.get_device_properties(index).uuid) == device.removeprefix("GPU-"):
            runtime.cuda_indices[device] = index
            return torch.device("cuda", index)
    raise UnavailableError(
        f"PyTorch cannot use {device}. Update the NVIDIA driver, or run `greenroom settings set device cpu`."
    )


def choose_dtype(setting: str, device: torch.device) -> tuple[torch.dtype, str]:
    if setting != "auto":
        return getattr(torch, setting), f"Runs in {setting}, as the dtype setting asks."
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device)[0] >= 8:
            return torch.bfloat16, "Runs in bfloat16, which this GPU supports."
        return torch.float16, "Runs in float16, as this GPU has no bfloat16."
    if has_fast_bf16():
        return torch.bfloat16, "Runs in bfloat16, which this processor supports."
    return torch.float32, "Runs in float32, as this processor has no bfloat16 instructions."


def _options(base: Base, limits: dict[torch.device, int], dtype: torch.dtype) -> dict[str, Any]:
    config = load_config(base.key.model, base.folder.path, base.trusted)
    if yarn := base.key.yarn:
        config.rope_parameters = {**config.rope_parameters, **yarn.rope}
        config.max_position_embeddings = yarn.context
    if getattr(text := config.get_text_config(), "output_router_logits", False):
        # They serve only to train the router, which stays frozen.
        text.output_router_logits = False
    options = {"config": config, "dtype": dtype, "device_map": {"": next(iter(limits))}}
    if len(limits) > 1:
        options |= {"device_map": "sequential", "max_memory": {gpu.index: size for gpu, size in limits.items()}}
    return options | quantization_options(config, base.key.quantization, dtype)


def load_weights(base: Base, room: dict[str, int], settings: Settings, task: OperationContext) -> Weights:
    """Load a base. `room` is the bytes that it may take on each device; with several, it is spread over them."""
    limits = {torch_device(device_id): size for device_id, size in room.items()}
    # Of several cards, the oldest decides.
    choices = [choose_dtype(settings.dtype, device) for device in limits]
    dtype, reason = max(choices, key=lambda choice: choice[0] == torch.float16)
    try:
        with exclusive(next(iter(limits)), task), _stoppable(task), explaining_failure(base.key.model):
            model, report = load_for_text(
                base.folder.path,
                use_safetensors=True,
                # Otherwise transformers fetches kernels from the Hub for some devices, and runs them.
                use_kernels=False,
                trust_remote_code=base.trusted,
                local_files_only=True,
                **_options(base, limits, dtype),
            )
    except (RuntimeError, MemoryError) as error:
        if not runtime.is_out_of_memory(error):
            raise
        raise DoesNotFitError(
            f"The device ran out of memory while loading {base.key.label}. Close other programs, or use fewer bits."
        ) from None
    if missing := sorted(report["missing_keys"]):
        # transformers would fill these with random numbers and carry on.
        raise DamagedError(f"{base.key.model} has no weights for {missing[0]}. Fetch the model again.")
    if any(parameter.device.type != next(iter(limits)).type for parameter in model.parameters()):
        where = "the GPUs together" if len(limits) > 1 else "the GPU"
        raise DoesNotFitError(f"The layers of {base.key.label} do not fit in {where}. Use fewer bits.")
    return make_ready(model, dtype, settings.tuned_path, [*base.notes, reason])


def make_ready(model: Any, dtype: torch.dtype, tuned: bool, notes: list[str]) -> Weights:
    """Give a model that is on its device the layout that it will be served from."""
    model.eval().requires_grad_(False)
    device = model.get_input_embeddings().weight.device
    _settle(model, dtype)
    experts.use_codes(model)
    known = tuned and not why_not_known(model)
    if tuned:
        merge_projections.flatten_scales(model)
    no_kernels = cpu_layout.why_no_kernels(model, dtype) if tuned and device.type == "cpu" else "they are not wanted"
    unpacked_bytes, layout = cpu_layout.arrange(model, device, dtype, pack=bool(no_kernels))
    if known and no_kernels:
        merge_projections.merge_projections(model)
    sizes = device_bytes(model)
    synchronize(sizes)
    return Weights(model, device, dtype, sizes, unpacked_bytes, [*notes, *layout], tuned, no_kernels)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for this thread's work on the GPUs among these devices, since generation runs on another stream."""
    for gpu in (device for device in devices if device.type == "cuda"):
        torch.cuda.current_stream(gpu).synchronize()


@contextlib.contextmanager
def _stoppable(task: OperationContext) -> Iterator[None]:
    """Make a load cancellable through transformers' progress bar, the only way in between two tensors."""

    def checked(tensors: Iterable[Any]) -> Iterator[Any]:
        for tensor in tensors:
            task.check()
            yield tensor

    def hook(factory: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return checked(arguments[0]) if options.get("desc") == "Loading weights" else factory(*arguments, **options)

    previous = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(previous)


@contextlib.contextmanager
def exclusive(device: torch.device, task: OperationContext) -> Iterator[None]:
    """Hold torch's global state between two micro-batches of any job, and leave its random numbers unchanged."""
    with runtime.TORCH_STATE_LOCK.held(task), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


def _settle(model: Any, dtype: torch.dtype) -> None:
    """Do now what the libraries would do at first use, when other models already share the tensors."""
    if (stored := model.get_input_embeddings().weight.dtype) != dtype:
        # transformers leaves the rest of a ready-quantized checkpoint in the precision that it was saved in.
        for parameter in model.parameters():
            if type(parameter) is torch.nn.Parameter and parameter.dtype == stored:
                parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "init_8bit_state") and module.weight.CB is not None:
            module.init_8bit_state()
        if hasattr(module, "compute_dtype"):
            # A ready-quantized checkpoint names a precision that this device may lack.
            module.compute_dtype = dtype
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_cpu and tensor.is_floating_point():
            # These are still mapped from the file, which would stay open and could change under us.
            tensor.data = tensor.data.clone()
