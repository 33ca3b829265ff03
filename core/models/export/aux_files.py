"""Write the tokenizer and the configs that go with exported weights."""

import json
import shutil
from pathlib import Path
from typing import Any

from ...data.rendering import Renderer
from ..bases import Base
from ..folder import read_json

TEMPLATE = "chat_template.jinja"
_TOKENIZER = (
    "tokenizer.*", "tokenizer_config.json", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json",
    "vocab.*", "merges.txt", "spiece.model", "tekken.json", "*.tiktoken",
)  # fmt: skip
_PROCESSORS = ("*processor_config.json", "feature_extractor_config.json")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def copy_files(source: Path, out: Path, *patterns: str) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, out / file.name)


def add_tokenizer(base: Base, template: str, out: Path) -> None:
    """Copy the base's tokenizer, with `template` in place of its own."""
    copy_files(base.folder.path, out, *_TOKENIZER)
    file = out / "tokenizer_config.json"
    options = read_json(file) if file.exists() else {}
    # In both places, as older programs read only this one.
    write_json(file, options | {"chat_template": template})
    write_text(out / TEMPLATE, template)


def stop_ids(base: Base, renderer: Renderer) -> list[int]:
    """Return the tokens that end a reply in the engine."""
    return renderer.stop_tokens(_generation(base).get("eos_token_id"))


def complete_model(base: Base, renderer: Renderer, out: Path) -> None:
    """Add the licence, tokenizer, processors and generation config to merged weights and their config.json."""
    copy_files(base.folder.path, out, "LICENSE*", "NOTICE*", *_PROCESSORS, *(["*.py"] if base.trusted else []))
    add_tokenizer(base, renderer.template, out)
    write_json(out / "generation_config.json", _generation(base) | {"eos_token_id": stop_ids(base, renderer)})
    if yarn := base.key.yarn:
        config = read_json(out / "config.json")
        text = config.get("text_config") or config
        key = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
        text |= {key: (text.get(key) or {}) | yarn.rope, "max_position_embeddings": yarn.context}
        write_json(out / "config.json", config)


def _generation(base: Base) -> dict[str, Any]:
    file = base.folder.path / "generation_config.json"
    config = (base.folder.config.get("text_config") or {}) | base.folder.config
    return read_json(file) if file.exists() else {"eos_token_id": config.get("eos_token_id")}
