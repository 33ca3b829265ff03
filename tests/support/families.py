"""Tiny random checkpoints of today's model families, with their towers and their real chat templates."""

import json
import re
from typing import NamedTuple

from greenroom.core.models import runtime
from tests.support.models import make_tokenizer, vary_gains

with runtime.importing():
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    from greenroom.core.models.layers import dense_projections


class Tokens(NamedTuple):
    special: str
    plain: str
    """Added tokens that are not marked special."""
    stops: str
    """generation_config.json's. The first is the tokenizer's EOS."""
    bos: str | None = None


class Family(NamedTuple):
    model_type: str
    template: str
    tokens: Tokens
    text: dict
    towers: dict | None = None
    """The rest of a multimodal checkpoint's config."""


_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
QWEN = Tokens(
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|>", _TAGS, "<|im_end|> <|endoftext|>"
)
GEMMA = Tokens(
    "<pad> <eos> <bos> <|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> "
    '<|tool_response> <tool_response|> <|"|> <|think|> <|image|> <|audio|> <|video|>',
    "",
    "<eos> <turn|> <|tool_response>",
    "<bos>",
)
HARMONY = Tokens(
    "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> <|call|>",
    "",
    "<|return|> <|endoftext|> <|call|>",
    "<|startoftext|>",
)
MISTRAL = Tokens(
    "<s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [ARGS] "
    "[IMG] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    "",
    "</s>",
    "<s>",
)
GLM = Tokens(
    "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
    "<|endoftext|> <|user|> <|observation|>",
)

_TEXT = {
    "vocab_size": 288,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "sliding_window": 24,
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
    "pad_token_id": 256,
    # Its attention is not scaled down, so larger weights make it chaotic.
    "initializer_range": 0.04,
}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOWERS = {"vision_config": _QWEN_VISION | {"patch_size": 4, "num_position_embeddings": 16}}
_GEMMA_VISION = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 16}
_GEMMA_AUDIO = _TOWER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 64}

FAMILIES = {
    "qwen3.5": Family("qwen3_5", "qwen3_5_nothink", QWEN, _HYBRID, _QWEN_TOWERS),
    "qwen3.6-moe": Family(
        "qwen3_5_moe", "qwen3_6", QWEN, _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}, _QWEN_TOWERS
    ),
    "qwen3-moe": Family("qwen3_moe", "qwen3", QWEN, _EXPERTS),
    "qwen3-vl": Family(
        "qwen3_vl",
        "qwen3_vl",
        QWEN,
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}},
        {"vision_config": _QWEN_TOWERS["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "gemma4": Family(
        "gemma4",
        "gemma4_v5",
        GEMMA,
        _GEMMA | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64, "use_double_wide_mlp": True},
        {"vision_config": _GEMMA_VISION, "audio_config": _GEMMA_AUDIO},
    ),
    "gemma4-moe": Family(
        "gemma4",
        "gemma4_v10",
        GEMMA,
        _GEMMA
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
        {"vision_config": _GEMMA_VISION},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        HARMONY,
        {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 24}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}},
    ),
    # TRL has no template of Ministral 3's own. This one writes the same turns and calls.
    "ministral3": Family(
        "mistral3",
        "mistral_medium_3_5",
        MISTRAL,
        {
            "model_type": "ministral3",
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "llama_4_scaling_beta": 0.1}
            | {"original_max_position_embeddings": 32},
        },
        {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "patch_size": 4, "image_size": 16}},
    ),
}


def family_tokenizer(tokens, template):
    tokenizer = make_tokenizer(template, tokens.special.split(), tokens.stops.split()[0], tokens.bos)
    tokenizer.add_tokens(tokens.plain.split())
    return tokenizer


def whole_model(folder, **options):
    """A checkpoint as transformers loads it, towers and all."""
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") in ("fp8", "mxfp4"):
        # Where there is Triton or a GPU, it would fetch kernels from the Hub to run these as they are stored.
        options["config"], config.quantization_config["dequantize"] = config, True
    multimodal = config.get_text_config() is not config
    return (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(folder, **options)


def make_family(folder, name, seed=0, **overrides):
    """Save one of `FAMILIES`. `overrides` go to the language model's config."""
    family = FAMILIES[name]
    tokenizer = family_tokenizer(family.tokens, family.template)
    stops = tokenizer.convert_tokens_to_ids(family.tokens.stops.split())
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": None}
    text = _TEXT | ends | family.text | overrides
    config = AutoConfig.for_model(
        family.model_type, **({"text_config": text} | family.towers if family.towers else text)
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = (AutoModelForImageTextToText if family.towers else AutoModelForCausalLM).from_config(config)
        for path, weight in model.named_parameters():
            # Routers start at zero, which would send every token to the same experts.
            if weight.dim() == 2 and not weight.any() and not path.endswith("bias"):
                torch.nn.init.normal_(weight, std=0.2)
    model.generation_config.eos_token_id = stops
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.towers:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return vary_gains(folder)


def family_adapter(base, folder, seed=0, rank=4):
    """A LoRA that PEFT has made on the whole checkpoint, on its language model's dense projections."""
    model = whole_model(base)
    targets = "|".join(map(re.escape, dense_projections(model)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=8, target_modules=targets))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def store_quantized(folder, method):
    """Rewrite a checkpoint in FP8, as Ministral 3's are, or with MXFP4 experts, as gpt-oss's are."""
    tensors, numbers = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in list(tensors.items()):
        if method == "fp8" and name.endswith("_proj.weight") and "vis" not in name:
            scale = tensor.abs().max() / 448
            tensors |= {name: (tensor / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
        elif method == "mxfp4" and ".experts." in name and tensor.dim() == 3:
            count, width, height = tensors.pop(name).shape
            for part, low, high, last in (("blocks", 0, 256, [16]), ("scales", 121, 123, [])):
                size = (count, height, width // 32, *last)
                tensors[f"{name}_{part}"] = torch.randint(low, high, size, generator=numbers, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    stored = {"quant_method": method} | ({"weight_block_size": None} if method == "fp8" else {})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    return folder
