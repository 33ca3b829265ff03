"""Writes an export's model card (README.md): what it is, what made it, how it scored, and how to load it."""

import json
import re
import time
from collections.abc import Sequence

import yaml

from ...models.bases import BaseSpec, is_folder
from ...schema.archetypes import Benchmark, Version
from ...schema.evaluation import format_score
from ...schema.lineage import made_by

_KINDS = {
    "adapter": "A PEFT LoRA adapter",
    "merged": "A LoRA adapter merged into its base",
    "gguf": "A LoRA adapter for llama.cpp",
    "whole_gguf": "A LoRA adapter merged into its base, as one GGUF file",
    "ollama": "A LoRA adapter merged into its base, for Ollama",
}
_CHAT = """\
messages = [{system}{{"role": "user", "content": "Hello"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=128, do_sample=False{stops})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def python_usage(
    base: BaseSpec | None, system: str, stops: Sequence[int], *, multimodal: bool, own_tokenizer: bool = True
) -> str:
    """Return a code block that loads the export with transformers. `base` is None for a merged model."""
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    lines = [f"from transformers import {auto}, AutoTokenizer", ""]
    source = '"."'
    if base:
        source = repr(base.model) + (f", revision={base.revision!r}" if base.revision else "")
        lines.insert(0, "from peft import PeftModel")
    tokenizer = '"."' if own_tokenizer else source
    lines += [
        f"tokenizer = AutoTokenizer.from_pretrained({tokenizer})",
        f"model = {auto}.from_pretrained({source})",
        *(['model = PeftModel.from_pretrained(model, ".")'] if base else []),
        _CHAT.format(
            system=f'{{"role": "system", "content": {system!r}}}, ' if system else "",
            stops=f", eos_token_id={list(stops)}" if stops else "",
        ),
    ]
    return block("\n".join(lines), "python")


def model_card(
    version: Version,
    format: str,
    base: BaseSpec,
    system: str,
    scores: Sequence[Benchmark],
    usage: str,
    notes: Sequence[str],
) -> str:
    header: dict[str, object] = {"pipeline_tag": "text-generation", "tags": ["greenroom", "lora"]}
    if library := {"adapter": "peft", "merged": "transformers"}.get(format):
        header["library_name"] = library
    if not is_folder(base.model):
        header["base_model"] = base.model
    made = version.provenance
    facts = {
        "Base": base.model,
        "Base revision": base.revision,
        "Base’s quantization in training": version.quantization,
        "Started from": made and made.parent,
        "Made by": made_by(version),
        "Dataset id": made and made.dataset,
        "Model-written rows": made and ", ".join(f"{n:,} by {who}" for who, n in made.model_written.items()),
        "Made on": time.strftime("%Y-%m-%d", time.gmtime(version.created_at)),
        "Adapter’s SHA-256": version.sha256,
    }
    template = "the one that it was trained with" if version.template else "the base’s own"
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {version.archetype} {version.version}",
        f"{_KINDS[format]}, exported from Greenroom.",
        "\n".join(f"- {label}: {_code(str(value))}" for label, value in facts.items() if value),
        *(f"Note: {note}" for note in notes),
        "## Use\n\nFrom this folder:",
        usage,
        "## Prompt",
        f"Its chat template is {template}. " + ("Its system prompt is:" if system else "It has no system prompt."),
        *([block(system)] if system else []),
        *_closed(version),
        "## Scores",
        "\n".join(map(_score, scores)) or "It has not been benchmarked.",
    ]
    if made:
        parts += ["## Recipe", "Keys that are left out had Greenroom’s defaults."]
        parts.append(block(json.dumps(made.recipe, indent=2, ensure_ascii=False), "json"))
    return "\n\n".join(parts) + "\n"


def _closed(version: Version) -> list[str]:
    if not (closed := version.sampling.closed):
        return []
    said = f"Greenroom keeps its replies to {closed.summary}. Another server must be given this as a constraint:"
    schema = {"enum": closed.labels} if closed.labels else closed.json_schema
    return [said, block(json.dumps(schema, ensure_ascii=False), "json")]


def _score(scored: Benchmark) -> str:
    low, high = (format_score(scored.metric, end) for end in scored.interval)
    return (
        f"- {scored.version}: {_code(scored.metric)} {scored.shown} (95% interval {low} to {high}) "
        f"on {scored.n:,} items of {_code(scored.dataset_name)}"
    )


def _ticks(text: str, least: int) -> str:
    """Return more backticks than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def block(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _code(text: str) -> str:
    ticks, gap = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{gap}{' '.join(text.splitlines())}{gap}{ticks}"
