"""Cached models and versions that need no torch to make, as nothing runs them."""

import json
import time

import numpy as np
from safetensors.numpy import save_file

from greenroom.core.schema.archetypes import Archetype
from tests.support.hub import COMMIT


def model_files(folder, architecture="LlamaForCausalLM"):
    folder.mkdir(parents=True)
    config = {"architectures": [architecture], "model_type": "llama", "hidden_size": 8, "vocab_size": 16}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    save_file({"model.embed_tokens.weight": np.zeros((16, 8), np.float32)}, folder / "model.safetensors")
    return folder


def cache_model(cache, model, **options):
    """Returns its snapshot. Every model has the same commit, as a duplicated repository does."""
    folder = cache / f"models--{model.replace('/', '--')}"
    snapshot = model_files(folder / "snapshots" / COMMIT, **options)
    (folder / "blobs").mkdir()
    for file in list(snapshot.iterdir()):
        file.symlink_to(file.rename(folder / "blobs" / file.name))
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(COMMIT)
    return snapshot


def add_archetype(store, name, base, system_prompt=""):
    fields = {"system_prompt": system_prompt, "quantization": "none", "created_at": time.time()}
    with store.database.transaction():
        store.archetypes.save(Archetype(name=name, base=str(base), **fields))


def add_version(store, name, seed=0, config=None, metadata=None, size=8, **fields):
    """Adds a version, and makes it live."""
    with store.staging.folder() as staged, store.database.transaction():
        weights = {"layer.lora_A.weight": np.full((2, size), seed, np.float32)}
        save_file(weights, staged / "adapter_model.safetensors", metadata)
        (staged / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **(config or {})}))
        version = store.versions.add(name, staged, "test", **{"base": store.archetypes.get(name).base} | fields)
        store.archetypes.set_live(name, version.version, "deploy", "It was imported.")
    return version
