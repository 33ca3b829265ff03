"""Convert an adapter that PEFT saved as adapter_model.bin to safetensors."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from ..common.errors import InvalidInputError


def to_safetensors(pickled: Path, out: Path) -> None:
    try:
        # An ordinary unpickler runs whatever the file names. This one builds only tensors and plain containers.
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
    except Exception:
        tensors = None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
    ):
        raise InvalidInputError(
            "adapter_model.bin is incomplete, or holds more than tensors, which can run code when loaded. "
            "Save the adapter again with safe_serialization=True."
        )
    # Tied tensors share their memory, which safetensors refuses.
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, out, {"format": "pt"})
