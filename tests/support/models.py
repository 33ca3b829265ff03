"""Tiny random chat models and adapters, made on the spot with no download."""

from importlib import resources

from greenroom.core.models import runtime

with runtime.importing():
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def template(name):
    """A real model's chat template, from TRL's collection."""
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def make_tokenizer(chat_template="smollm2", special=CHATML, eos="<|im_end|>", bos=None):
    """One token for each byte. Pad is EOS, as in many real models."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=eos, pad_token=eos, bos_token=bos)
    tokenizer.chat_template = chat_template and template(chat_template)
    return tokenizer


def make_base(folder, kind="llama", seed=0, chat_template="smollm2", **overrides):
    tokenizer = make_tokenizer(chat_template)
    sizes = {
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        # Larger than usual, so that the output depends on the input and a LoRA can steer it.
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    options = {key: value for key, value in (sizes | overrides).items() if value is not ...}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def vary_gains(base):
    """Give a base biases and gains other than the zeros and ones that it is born with."""
    tensors, numbers = load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        if tensor.dim() == 1:
            tensor += 0.3 * torch.randn(tensor.shape, generator=numbers)
    save_file(tensors, base / "model.safetensors")
    return base


def make_adapter(base, folder, seed=0, scale=0.05, *, load=AutoModelForCausalLM.from_pretrained, **options):
    """A LoRA whose matrices are all non-zero; PEFT's own start is an adapter that does nothing."""
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = get_peft_model(load(base), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=scale)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder
