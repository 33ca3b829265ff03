"""A model's dimensions, and memory estimates from them. The pool measures the real size once it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...hardware.system import CPU, has_fast_bf16
from ...schema.models import Quantization
from ..architectures import expects_kernels

# NF4 adds a float32 scale to each 64 weights; int8 adds one to each row, which is next to nothing.
BYTES_PER_WEIGHT = {"4bit": 0.5 + 4 / 64, "8bit": 1.005}
BYTES_PER_TRAINED_WEIGHT = 16
"""A float32 value, a gradient and two moments."""
_PREFILL_TOKENS = 2048
"""While a prompt is read, a sliding-window layer holds up to this many tokens beyond its window."""
_SCAN_BYTES = 0.42
"""What a linear-attention layer keeps for the backward pass, for each token and value of its state. Measured."""
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_PLAIN_TYPES = {"llama": (), "qwen2": (), "qwen3": ("head_dim",)}
"""Each with the other keys whose default in transformers is not the one that `from_config` takes."""


def float_bytes(dtype: str, device: str) -> int:
    """Return the size of a float under the `dtype` setting."""
    return 4 if dtype == "float32" or (dtype == "auto" and device == CPU and not has_fast_bf16()) else 2


def is_plain(config: Mapping[str, Any]) -> bool:
    """Say whether `ModelDims.from_config` is right for a config, so that the model need not be built to be counted."""
    if (others := _PLAIN_TYPES.get(str(config.get("model_type")))) is None:
        return False
    if any(config.get(key) for key in ("auto_map", "quantization_config", "use_sliding_window", "per_layer_config")):
        return False
    return all(isinstance(config.get(key), int) and config[key] > 0 for key in (*_SIZES, "vocab_size", *others))


@dataclass(frozen=True)
class ModelDims:
    hidden: int
    intermediate: int
    """The width of a layer's MLP. For a mixture, that of the experts that a token goes to, and of any beside them."""
    layers: int
    kv_width: int
    """Key heads × head size."""
    vocabulary: int
    context: int
    quantizable: int
    """Weights in the linear layers that 4 and 8 bits shrink."""
    unquantized: int
    stored_bytes: int | None = None
    """The size in memory, where that does not depend on the precision."""
    query_width: int = 0
    """Query heads × head size."""
    is_known_family: bool = False
    """Whether it is a Llama or a Qwen that our own forward passes are expected to take."""
    experts: int = 0
    """Weights in a mixture's stacked experts, which only 4 bits shrink."""
    experts_per_token: int = 0
    idle: int = 0
    """Weights that a token is not multiplied by: the other experts', and tables of per-layer embeddings."""
    stored_width: float | None = None
    """The bytes of a `quantizable` weight in a ready-quantized checkpoint, which loads as it is stored."""
    lora_weights: int = 0
    """The weights of a rank-1 LoRA on all the dense projections."""
    full_cache: int = 0
    """The floats of keys and values that a token adds to the layers that keep every token."""
    window_cache: int = 0
    """The same for the layers that keep only the last `window` tokens."""
    window: int = 0
    recurrent_state: int = 0
    """The float32 values that linear-attention layers keep for a sequence, whatever its length."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelDims":
        """Read a config, counting weights as a Llama has them. Unless it `is_plain`, that is only a rough count."""
        text = {**config, **(config.get("text_config") or {})}

        def first(*keys: str, default: int) -> int:
            return next((text[key] for key in keys if isinstance(text.get(key), int) and text[key] > 0), default)

        hidden = first("hidden_size", "n_embd", "d_model", default=1024)
        intermediate = first("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        layers = first("num_hidden_layers", "n_layer", "n_layers", default=1)
        heads = first("num_attention_heads", "n_head", "n_heads", default=1)
        head_size = first("head_dim", default=hidden // heads)
        query_width, kv_width = heads * head_size, first("num_key_value_heads", default=heads) * head_size
        vocabulary = first("vocab_size", default=32000)
        is_tied = text.get("tie_word_embeddings", not is_plain(config))
        return cls(
            hidden=hidden,
            intermediate=intermediate,
            layers=layers,
            kv_width=kv_width,
            vocabulary=vocabulary,
            context=first("max_position_embeddings", "n_positions", "max_seq_len", default=4096),
            quantizable=layers * hidden * (2 * query_width + 2 * kv_width + 3 * intermediate),
            unquantized=hidden * (vocabulary * (1 if is_tied else 2) + 2 * layers + 1),
            query_width=query_width,
            is_known_family=expects_kernels(config),
            lora_weights=layers * (7 * hidden + 2 * query_width + 2 * kv_width + 3 * intermediate),
            full_cache=2 * layers * kv_width,
        )

    @property
    def parameters(self) -> int:
        return self.quantizable + self.experts + self.unquantized

    @property
    def active_parameters(self) -> int:
        """The weights that a token passes through, on which its arithmetic depends."""
        return self.parameters - self.idle

    def weight_bytes(self, quantization: Quantization, width: int) -> int:
        linear = self.quantizable * (self.stored_width or BYTES_PER_WEIGHT.get(quantization, width))
        return self.stored_bytes or round(linear + self._expert_bytes(quantization, width) + self.unquantized * width)

    def _expert_bytes(self, quantization: Quantization, width: int) -> float:
        return self.experts * (BYTES_PER_WEIGHT["4bit"] if quantization == "4bit" else width)

    def largest_layer_bytes(self, quantization: Quantization, width: int) -> int:
        """Return the size of the embeddings, or of a layer's experts if that is more."""
        return max(self.vocabulary * self.hidden * width, round(self._expert_bytes(quantization, width) / self.layers))

    def cache_bytes(self, tokens: int, width: int, sequences: int = 1) -> int:
        """Return the most that the keys and values take, for sequences of `tokens` each."""
        in_windows = min(sequences * tokens, sequences * self.window + _PREFILL_TOKENS)
        return width * (self.full_cache * sequences * tokens + self.window_cache * in_windows)

    def sequence_bytes(self, tokens: int, width: int, sequences: int = 1) -> int:
        """Return all that generating takes for sequences of `tokens` each: keys, values and recurrent state."""
        return self.cache_bytes(tokens, width, sequences) + 4 * self.recurrent_state * sequences

    def job_bytes(self, *, rank: int, tokens: int, width: int, checkpointing: bool) -> int:
        """Estimate what LoRA training adds to a loaded base, for a micro-batch of `tokens`."""
        adapter = BYTES_PER_TRAINED_WEIGHT * rank * self.lora_weights
        # A mixture keeps each chosen expert's output, for the gradient of its share.
        floats = (14 + self.experts_per_token) * self.hidden + 6 * self.intermediate
        layer = tokens * (width * floats + 16 * self.hidden + round(_SCAN_BYTES * self.recurrent_state / self.layers))
        activations = 2 * layer + self.layers * tokens * self.hidden * width if checkpointing else self.layers * layer
        # TRL scores the vocabulary in pieces, and keeps a few float32 copies of one.
        logits = 16 * min(tokens, 4096) * min(self.vocabulary, 8192)
        return adapter + activations + logits
