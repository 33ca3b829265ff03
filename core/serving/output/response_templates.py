"""The response templates by which transformers' parser reads each family's replies.

They are TRL's, corrected where a model writes more than its chat template does. TRL is imported only when one is
needed, which plain chat with <think> tags never does.
"""

import functools
import json
from typing import Any, Literal

from ...models import runtime

ResponseTemplate = dict[str, Any]
Family = Literal["qwen", "glm", "gemma", "harmony", "mistral"]

_NAME = r"(?P<name>[\w.-]+)"
_RECIPIENT = rf"to=(?:functions\.)?{_NAME}"
BARE_KEY = r'[^\s{}\[\],:"<](?:[^{}\[\],:"<\n]*[^\s{}\[\],:"<])?'
"""An argument's name that Gemma 4 can write without quotes."""
_CONTENT_TYPE = r"\s*(?:<\|constrain\|>)?\w*<\|message\|>"

# TRL has none for Mistral.
_MISTRAL: ResponseTemplate = {
    "start_anchor": ["[/INST]", "[/TOOL_RESULTS]"],
    "fields": {
        "reasoning_content": {"open": "[THINK]", "close": "[/THINK]"},
        "content": {"close": "</s>"},
        "tool_calls": {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}

_TAGS = (
    "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> "
    '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> '
    "<|start|> <|channel|> <|constrain|> <|message|> <|end|> "
    "[THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS]"
)


def _corrected(template: ResponseTemplate, **changes: dict[str, Any]) -> ResponseTemplate:
    """Change some keys of a template's fields. A pattern takes the place of the literal of its name."""
    fields = dict(template["fields"])
    for name, change in changes.items():
        fields[name] = {key: value for key, value in fields[name].items() if f"{key}_pattern" not in change} | change
    return template | {"fields": fields}


@functools.cache
def family_templates() -> dict[Family, ResponseTemplate]:
    with runtime.importing():
        from trl import chat_template_utils as trl
    # TRL's trim a string argument, which spoils indented code.
    untrimmed = {"value_parser": {"name": "text", "args": {"strip": False}}}
    parameter = {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"}
    argument = trl.glm4moe_template["fields"]["tool_calls"]["content_args"]
    return {
        "qwen": _corrected(
            trl.qwen3_5_template,
            tool_calls={"close_pattern": r"</function>\s*(?:</tool_call>)?", "content_args": parameter | untrimmed},
        ),
        "glm": _corrected(trl.glm4moe_template, tool_calls={"content_args": argument | untrimmed}),
        "gemma": _corrected(trl.gemma4_template, tool_calls={"open_pattern": rf"<\|tool_call>call:{_NAME}"}),
        # The model names a tool after the channel, where its template does so before, and may speak before a call.
        "harmony": _corrected(
            trl.gptoss_template,
            content={
                "open_pattern": rf"<\|channel\|>(?:final|commentary){_CONTENT_TYPE}",
                "close_pattern": r"<\|(?:end|return)\|>",
            },
            tool_calls={
                "open_pattern": rf"(?: ?{_RECIPIENT}\s*<\|channel\|>\w+|<\|channel\|>\w+ {_RECIPIENT}){_CONTENT_TYPE}",
                "close_pattern": r"<\|(?:call|end)\|>",
            },
        ),
        "mistral": _MISTRAL,
    }


def own_template(tokenizer: Any) -> ResponseTemplate | None:
    """Return the response template that a tokenizer brings, if transformers can read it."""
    if not (template := getattr(tokenizer, "response_template", None)):
        return None
    try:
        compiled(template)
    except (ValueError, TypeError):
        return None
    return dict(template)


def compiled(template: ResponseTemplate) -> Any:
    with runtime.importing():
        from transformers.utils.chat_parsing.response_templates import load_response_template
    return load_response_template(template)


@functools.lru_cache(maxsize=16)
def mark_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the tags of reasoning, channels and tool calls that are single tokens, by id."""
    own = json.dumps((own_template(tokenizer) or {}).get("fields", ""), ensure_ascii=False).replace("\\", "")
    tags = _TAGS.split()
    return {
        token: text
        for text, token in tokenizer.get_added_vocab().items()
        if text in tags or (text.startswith(("<", "[")) and text.endswith((">", "]")) and text in own)
    }
