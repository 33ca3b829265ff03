"""Write GGUF files for llama.cpp: a LoRA adapter, or a whole model with its vocabulary."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...store.tables.versions import CONFIG, WEIGHTS
from ..adapters import lora_pairs, why_not_stackable
from ..folder import read_json, weight_files
from ..stored_formats import stored_format
from .merging import require_finite

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its own copy of each way to split text before merging, and wants it by name.
_SPLITTERS = {
    ("Digits", "ByteLevel"): "smollm",
    ("ByteLevel",): "gpt-2",
    (_WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
Precision = Callable[[str, str], str]
"""From a matrix's name in the file and its stored type, the type to write."""


class ServingDefaults(NamedTuple):
    """What llama.cpp is to do when a request is silent."""

    stop_tokens: Sequence[int] = ()
    temperature: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def write_adapter(adapter: Path, model: dict[str, Any], out: Path, precision: str = "F32") -> None:
    """Write an adapter for llama.cpp's --lora. `model` is the base's config.json."""
    if model.get("model_type") not in _ARCHITECTURES:
        raise InvalidInputError(
            f"A GGUF adapter can be written for Llama, Qwen 2, Qwen 3 and text-only Gemma 3, and this base is "
            f"{model.get('model_type')}. Export it as an adapter, and try llama.cpp's convert_lora_to_gguf.py."
        )
    config, tensors = read_json(adapter / CONFIG), load_file(adapter / WEIGHTS)
    pairs, reason = lora_pairs(config, tensors), why_not_stackable(config, list(tensors))
    if "lm_head" in pairs and model.get("tie_word_embeddings", model["model_type"] == "gemma3_text"):
        reason = "it changes an output layer that is tied to the embeddings"
    if reason:
        raise InvalidInputError(f"llama.cpp cannot apply this adapter, as {reason}. Export it as merged or ollama.")
    alpha, names, kind = float(config.get("lora_alpha") or 1), _Names(model), gguf.GGMLQuantizationType[precision]
    with _writing(out, model) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for layer, pair in pairs.items():
            name = names.of(f"{layer}.weight")
            # llama.cpp scales every layer by one alpha over its rank, so rsLoRA and alpha_pattern go into the matrix.
            up = _for_rope(name, pair.up.float() * (pair.scale * len(pair.down) / alpha), model)
            for half, matrix in (("a", pair.down), ("b", up)):
                writer.add_tensor(f"{name}.lora_{half}", _encoded(require_finite(matrix, layer), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def why_no_gguf(folder: Path) -> str | None:
    """Say why `write_model` cannot write this model."""
    config = read_json(folder / "config.json")
    if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
        return f"it is a {config.get('model_type')} model"
    if stored_format(config):
        return "it is stored quantized"
    if config.get("hidden_act", "silu") != "silu" or config.get("use_sliding_window"):
        return "its layers are not the usual ones"
    if _rope(config)["rope_type"] not in ("default", "yarn", "llama3"):
        return f"its position encoding is {_rope(config)['rope_type']}"
    return None if splitter(folder) else "its tokenizer is of another kind"


def write_model(
    folder: Path,
    out: Path,
    task: OperationContext,
    precision: Precision = lambda _, stored: stored,
    defaults: ServingDefaults | None = None,
) -> None:
    """Write a whole model, a tensor at a time."""
    config = read_json(folder / "config.json")
    names, plan = _Names(config), []
    with _writing(out, config) as writer, contextlib.ExitStack() as files:
        _add_sizes(writer, config)
        add_vocabulary(writer, folder, config)
        _add_defaults(writer, defaults or ServingDefaults())
        if (factors := _rope_factors(config)) is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        for path in weight_files(folder):
            file = files.enter_context(safe_open(folder / path, framework="pt"))
            # Old checkpoints keep their rotations' frequencies, which llama.cpp works out.
            for key in (key for key in file.keys() if not key.endswith("inv_freq")):  # noqa: SIM118
                name, part = names.of(key), file.get_slice(key)
                shape = part.get_shape()
                kind = gguf.GGMLQuantizationType["F32" if len(shape) == 1 else precision(name, part.get_dtype())]
                if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                    kind = gguf.GGMLQuantizationType.F16
                in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
                writer.add_tensor_info(name, in_bytes, numpy.dtype("uint8"), math.prod(in_bytes), kind)
                plan.append((file, key, name, kind))
        usual = next(kind.name for *_, name, kind in plan if name.endswith("ffn_up.weight"))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if factors is not None:
            writer.write_tensor_data(factors)
        for done, (file, key, name, kind) in enumerate(plan):
            task.check()
            task.report("Writing GGUF", done, len(plan))
            writer.write_tensor_data(_encoded(_for_rope(name, file.get_tensor(key), config), kind))


class _Names:
    def __init__(self, config: dict[str, Any]) -> None:
        self._known = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])

    def of(self, key: str) -> str:
        if name := self._known.get_name(key, try_suffixes=(".weight", ".bias")):
            return name
        raise InvalidInputError(f"llama.cpp has no name for {key}. Export it as an adapter, or as merged.")


@contextlib.contextmanager
def _writing(out: Path, config: dict[str, Any]) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]])
    with contextlib.closing(writer):
        writer.add_name(out.stem)
        yield writer


def _encoded(tensor: torch.Tensor, kind: gguf.GGMLQuantizationType) -> Any:
    return gguf.quantize(tensor.float().contiguous().numpy(), kind)


def _key_heads(config: dict[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _for_rope(name: str, tensor: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    """Permute Llama's query and key rows: transformers rotates row i with i + half, and llama.cpp neighbours."""
    heads = {"attn_q": config["num_attention_heads"], "attn_k": _key_heads(config)}.get(name.split(".")[-2])
    if heads is None or config["model_type"] != "llama":
        return tensor
    return tensor.reshape(heads, 2, -1, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the rope parameters, whether transformers 4 or 5 wrote them."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": given.get("type", "default"), **given}


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope_factors(config: dict[str, Any]) -> Any:
    """Return what Llama 3.1 divides each rotation's frequency by, which llama.cpp takes as a tensor. Else None."""
    if (rope := _rope(config))["rope_type"] != "llama3":
        return None
    frequencies = float(rope["rope_theta"]) ** -(numpy.arange(0, _head_size(config), 2) / _head_size(config))
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    unchanged = numpy.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return (1 / ((1 - unchanged) / rope["factor"] + unchanged)).astype(numpy.float32)


def _add_defaults(writer: gguf.GGUFWriter, defaults: ServingDefaults) -> None:
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), defaults.stop_tokens, strict=False):
        add(token)
    adders = (writer.add_sampling_temp, writer.add_sampling_min_p, writer.add_sampling_penalty_repeat)
    for add_option, value in zip(adders, defaults[1:], strict=True):
        if value is not None:
            add_option(value)


def _add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head_size, rope = _head_size(config), _rope(config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(_key_heads(config))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        )


def splitter(folder: Path) -> str | None:
    """Return llama.cpp's name for the model's pre-tokenizer, or None if the tokenizer cannot be written."""
    tokenizer = read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else {}
    if tokenizer.get("model", {}).get("type") != "BPE" or not (whole := tokenizer.get("pre_tokenizer")):
        return None
    steps = whole.get("pretokenizers", [whole])
    return _SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps))


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer, options = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    found = {number: (token, gguf.TokenType.NORMAL) for token, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        found[added["id"]] = (added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"])
    rows = [found.get(number, (f"[unused {number}]", gguf.TokenType.UNUSED)) for number in range(config["vocab_size"])]
    tokens = [token for token, _ in rows]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]

    def number(role: str) -> int | None:
        token = options.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return tokens.index(text) if text in tokens else None

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(folder) or "")
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in rows])
    # llama.cpp insists on a merge; this one can never apply.
    writer.add_token_merges(merges or ["[no] [merge]"])
    if (end := number("eos")) is not None:
        writer.add_eos_token_id(end)
        writer.add_bos_token_id(end if (start := number("bos")) is None else start)
    # The chat template writes its own.
    writer.add_add_bos_token(False)
    file = folder / "chat_template.jinja"
    if template := file.read_text(encoding="utf-8") if file.exists() else options.get("chat_template"):
        writer.add_chat_template(template)
