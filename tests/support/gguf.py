"""Llama models with a byte-level BPE tokenizer, and their LoRA adapters, as GGUF files for llama.cpp."""

import json
import math
import re
from pathlib import Path

import gguf
from safetensors.torch import load_file

_WHOLE = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(model_folder, out_path, precision="F32"):
    """`precision` is that of the layers' matrices: F32, F16, Q8_0 or Q4_0. With Q4_0 the embeddings are Q8_0."""
    folder, config = Path(model_folder), _config(model_folder)
    writer, heads = gguf.GGUFWriter(out_path, "llama"), config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_name(folder.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if precision == "F32" else f"MOSTLY_{precision}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, folder, config)
    for file in sorted(folder.glob("*.safetensors")):
        for key, tensor in load_file(file).items():
            name = _name(key.removesuffix(".weight"))
            kind = "F32" if tensor.ndim == 1 else "Q8_0" if precision == "Q4_0" and "blk" not in name else precision
            _add(writer, f"{name}.weight", _for_rope(name, tensor, config), kind)
    return _finish(writer, out_path)


def write_lora_gguf(peft_folder, model_folder, out_path, precision="F32"):
    """For llama-server's --lora. `precision` is F32 or F16."""
    folder, config = Path(peft_folder), _config(model_folder)
    lora = _read(folder / "adapter_config.json")
    assert not any(map(lora.get, ("use_dora", "alpha_pattern", "rank_pattern", "modules_to_save"))), "not a plain LoRA"
    writer = gguf.GGUFWriter(out_path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # llama.cpp always divides by the rank, where rsLoRA divides by its root.
    writer.add_float32(
        gguf.Keys.Adapter.LORA_ALPHA, lora["lora_alpha"] * (math.sqrt(lora["r"]) if lora.get("use_rslora") else 1)
    )
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, side = re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", key).groups()
        name = _name(module)
        _add(
            writer,
            f"{name}.weight.lora_{side.lower()}",
            _for_rope(name, tensor, config) if side == "B" else tensor,
            precision,
        )
    return _finish(writer, out_path)


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _config(folder):
    config = _read(Path(folder) / "config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    assert config["model_type"] == "llama" and rope.get("rope_type", "default") == "default", "not a plain Llama"
    return config


def _name(module):
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{layer[1]}.{_IN_A_LAYER[layer[2]]}"
    return _WHOLE[module]


def _for_rope(name, tensor, config):
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.rpartition(".")[2])
    return tensor.unflatten(0, (config[heads], 2, -1)).transpose(1, 2).flatten(0, 2) if heads else tensor


def _add(writer, name, tensor, precision):
    kind = gguf.GGMLQuantizationType[precision]
    writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), kind), raw_dtype=kind)


def _add_tokenizer(writer, folder, config):
    tokenizer, options = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    found = {number: (token, gguf.TokenType.NORMAL) for token, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        found[added["id"]] = (added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"])
    rows = [found.get(number, (f"[unused {number}]", gguf.TokenType.UNUSED)) for number in range(config["vocab_size"])]
    tokens = [token for token, _ in rows]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in rows])
    # llama.cpp insists on a merge; this one can never apply.
    writer.add_token_merges(merges or ["[no] [merge]"])
    writer.add_bos_token_id(tokens.index(options.get("bos_token") or options["eos_token"]))
    writer.add_eos_token_id(tokens.index(options["eos_token"]))
    writer.add_add_bos_token(False)
    template = folder / "chat_template.jinja"
    writer.add_chat_template(template.read_text(encoding="utf-8") if template.exists() else options["chat_template"])


def _finish(writer, out_path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(out_path)
