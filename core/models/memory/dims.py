"""A model's dimensions, and memory estimates from them. The pool measures the real size once it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...hardware.system import CPU, has_fast_bf16
from ...schema.models import Quantization
from ..architectures import expects_kernels

# NF4 adds a float32 scale to each 64 weights; int8 adds one to each row, which is next to nothing.
_BYTES_PER_WEIGHT = {"4bit": 0.5 + 4 / 64, "8bit": 1.005}


def float_bytes(dtype: str, device: str) -> int:
    """Return the size of a float under the `dtype` setting."""
    return 4 if dtype == "float32" or (dtype == "auto" and device == CPU and not has_fast_bf16()) else 2


@dataclass(frozen=True)
class ModelDims:
    hidden: int
    intermediate: int
    layers: int
    kv_width: int
    """Key heads × head size."""
    vocabulary: int
    context: int
    quantizable: int
    """Weights in linear layers other than the output layer."""
    unquantized: int
    stored_bytes: int | None = None
    """For a ready-quantized checkpoint, which loads as it is stored."""
    query_width: int = 0
    """Query heads × head size."""
    is_known_family: bool = False
    """Whether it is a Llama or a Qwen that our own forward passes are expected to take."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelDims":
        """Read a config, counting weights as a Llama has them. The files' own counts replace these where known."""
        text = {**config, **(config.get("text_config") or {})}

        def first(*keys: str, default: int) -> int:
            return next((text[key] for key in keys if isinstance(text.get(key), int) and text[key] > 0), default)

        hidden = first("hidden_size", "n_embd", "d_model", default=1024)
        intermediate = first("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        layers = first("num_hidden_layers", "n_layer", "n_layers", default=1)
        heads = first("num_attention_heads", "n_head", "n_heads", default=1)
        head_size = first("head_dim", default=hidden // heads)
        kv_width = first("num_key_value_heads", default=heads) * head_size
        vocabulary = first("vocab_size", default=32000)
        return cls(
            hidden=hidden,
            intermediate=intermediate,
            layers=layers,
            kv_width=kv_width,
            vocabulary=vocabulary,
            context=first("max_position_embeddings", "n_positions", "max_seq_len", default=4096),
            quantizable=layers * hidden * (2 * heads * head_size + 2 * kv_width + 3 * intermediate),
            unquantized=hidden * (vocabulary * (1 if text.get("tie_word_embeddings", True) else 2) + 2 * layers + 1),
            query_width=heads * head_size,
            is_known_family=expects_kernels(config),
        )

    @property
    def parameters(self) -> int:
        return self.quantizable + self.unquantized

    def weight_bytes(self, quantization: Quantization, width: int) -> int:
        return self.stored_bytes or round(
            self.quantizable * _BYTES_PER_WEIGHT.get(quantization, width) + self.unquantized * width
        )

    def cache_bytes(self, tokens: int, width: int) -> int:
        return 2 * self.layers * self.kv_width * width * tokens

    def job_bytes(self, *, rank: int, tokens: int, width: int, checkpointing: bool) -> int:
        """Estimate what LoRA training adds to a loaded base, for a micro-batch of `tokens`."""
        # Each weight has a float32 value, a gradient and two moments.
        adapter = 16 * rank * self.layers * (9 * self.hidden + 2 * self.kv_width + 3 * self.intermediate)
        layer = tokens * (width * (14 * self.hidden + 6 * self.intermediate) + 16 * self.hidden)
        activations = 2 * layer + self.layers * tokens * self.hidden * width if checkpointing else self.layers * layer
        # TRL scores the vocabulary in pieces, and keeps a few float32 copies of one.
        logits = 16 * min(tokens, 4096) * min(self.vocabulary, 8192)
        return adapter + activations + logits
