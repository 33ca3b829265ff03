"""Tiny random sentence-embedding models, and sentence-transformers' own embeddings of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.models import make_tokenizer

PROVIDED = Path(__file__).parents[2] / ".venv" / "sentence-transformers"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_REFERENCE = """
import json, sys
from sentence_transformers import SentenceTransformer
models, texts = json.load(sys.stdin)
print(json.dumps([SentenceTransformer(model, device="cpu").encode(texts).tolist() for model in models]))
"""


def make_encoder(folder, poolings=("mean_tokens",), *, dense=False, normalize=True, prompt=None, include_prompt=True):
    """It reads 40 bytes of a text."""
    import torch
    from safetensors.torch import save_file
    from transformers import BertConfig, BertModel

    def write(name, value):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=288, initializer_range=0.3, **sizes)).save_pretrained(folder)
        linear = torch.nn.Linear(32 * len(poolings), 8)
    make_tokenizer(None).save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *["Dense"] * dense, *["Normalize"] * normalize]
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds) if place)]
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write("modules.json", modules)
    write("sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": False})
    modes = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True for mode in poolings}
    write("1_Pooling/config.json", {"word_embedding_dimension": 32, "include_prompt": include_prompt, **modes})
    if prompt:
        write("config_sentence_transformers.json", {"prompts": {"query": prompt}, "default_prompt_name": "query"})
    if dense:
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        write("2_Dense/config.json", {"in_features": linear.in_features, "out_features": 8, "bias": True, **activation})
        save_file(
            {f"linear.{name}": value for name, value in linear.state_dict().items()},
            folder / "2_Dense/model.safetensors",
        )
    return folder


def reference(models, texts):
    """Return each model's embeddings of the texts, by sentence-transformers."""
    asked, environment = json.dumps([list(map(str, models)), texts]), os.environ | {"PYTHONPATH": str(PROVIDED)}
    ran = subprocess.run(
        [sys.executable, "-c", _REFERENCE], input=asked, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)
