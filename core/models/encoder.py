"""Loads a sentence-embedding model with transformers, and embeds texts as sentence-transformers would."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from ..common.errors import DamagedError, InvalidInputError
from ..common.operation import OperationContext
from ..schema.settings import Settings
from .bases import Base
from .encoder_config import EncoderConfig, EncoderModule
from .folder import read_json
from .loading import Weights, choose_dtype, exclusive, torch_device
from .pretrained import explaining_failure
from .sharing import device_bytes

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


def _mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


# From states [texts, tokens, width] and a mask [texts, tokens, 1] that is padded on the right, to [texts, width].
_POOL: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda states, mask: _mean(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda states, mask: (states * (mask.cumsum(1) == mask.sum(1, keepdim=True)) * mask).sum(1),
}


class Embedded(NamedTuple):
    vectors: torch.Tensor
    """float32 [texts, width], on the processor."""
    tokens: int
    truncated: list[int]
    """The indexes of the texts that were longer than the model reads."""


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors)


def _layer(model: str, folder: Path, module: EncoderModule) -> torch.nn.Module:
    if module.kind == "Normalize":
        return _Normalize()
    config_file, weights_file = (folder / name for name in module.files)
    config = read_json(config_file)
    if (activation := config.get("activation_function", "Tanh").rpartition(".")[2]) not in _ACTIVATIONS:
        raise InvalidInputError(f"{model} has the activation {activation}, which is not supported. Choose another.")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in load_file(weights_file).items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, activation)())


class Encoder(torch.nn.Module):
    """A transformer with its pooling. It is used by one thread at a time, as its tokenizer must be."""

    def __init__(self, base: Base, transformer: Any, tokenizer: Any) -> None:
        super().__init__()
        self._config = config = EncoderConfig.read(base.key.model, base.folder.path)
        self.transformer, self._tokenizer = transformer, tokenizer
        self.head = torch.nn.Sequential(
            *(_layer(base.key.model, base.folder.path, one) for one in config.after_pooling)
        )
        self._max_length = config.max_length or min(base.context, tokenizer.model_max_length)
        tokenizer.padding_side = "right"

    @torch.inference_mode()
    def embed(self, texts: Sequence[str], tokens_at_once: int, task: OperationContext) -> Embedded:
        config = self._config
        texts = [config.prompt + text for text in texts]
        texts = [text.lower() for text in texts] if config.lower_case else texts
        # One more than fits tells a text that was cut from one that just fits.
        lengths = list(map(len, self._tokenizer(texts, truncation=True, max_length=self._max_length + 1).input_ids))
        order, parts = sorted(range(len(texts)), key=lambda index: -lengths[index]), list[torch.Tensor]()
        while (start := sum(map(len, parts))) < len(order):
            task.check()
            count = max(1, tokens_at_once // max(lengths[order[start]], 1))
            parts.append(self._embed([texts[index] for index in order[start : start + count]]))
        truncated = [index for index, length in enumerate(lengths) if length > self._max_length]
        return Embedded(torch.cat(parts)[torch.tensor(order).argsort()], sum(lengths) - len(truncated), truncated)

    def _embed(self, texts: list[str]) -> torch.Tensor:
        options = {"padding": True, "truncation": True, "max_length": self._max_length, "return_tensors": "pt"}
        inputs = self._tokenizer(texts, **options).to(self.transformer.device)
        states, mask = self.transformer(**inputs).last_hidden_state.float(), inputs.attention_mask[..., None].float()
        if self._config.prompt and not self._config.pools_prompt:
            ids = self._tokenizer(self._config.prompt).input_ids
            mask[:, : len(ids) - (ids[-1] in self._tokenizer.all_special_ids)] = 0
        vectors: torch.Tensor = self.head(torch.cat([_POOL[mode](states, mask) for mode in self._config.poolings], 1))
        return vectors.cpu()


def load_encoder(base: Base, device_id: str, settings: Settings, task: OperationContext) -> Weights:
    device, options = torch_device(device_id), {"trust_remote_code": base.trusted, "local_files_only": True}
    # `Bases.as_encoder` has counted a small model at full precision.
    dtype = torch.float32 if base.folder.shape.stored_bytes else choose_dtype(settings.dtype, device)[0]
    with exclusive(device, task), explaining_failure(base.key.model):
        transformer, report = AutoModel.from_pretrained(
            base.folder.path, use_safetensors=True, use_kernels=False, dtype=dtype, output_loading_info=True, **options
        )
        encoder = Encoder(base, transformer, AutoTokenizer.from_pretrained(base.folder.path, **options))
    # BERT's own pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise DamagedError(f"{base.key.model} has no weights for {missing[0]}. Fetch the model again.")
    encoder.to(device).eval().requires_grad_(False)
    notes = [f"An embedding model, in {str(dtype).removeprefix('torch.')}."]
    return Weights(encoder, device, dtype, device_bytes(encoder), 0, notes, False, "it is an embedding model")
