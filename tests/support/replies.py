"""Renderers for today's families of models, and reading a reply's tokens as the engine does."""

import functools
import json

from greenroom.core.data.rendering import Renderer
from greenroom.core.serving.output.detokenizer import Detokenizer
from greenroom.core.serving.output.tool_calls import ToolCallParser, readers_of
from tests.support.families import GEMMA, GLM, HARMONY, MISTRAL, QWEN, family_tokenizer
from tests.support.rows import assistant, call

TEMPLATES = {
    "qwen3_5_nothink": QWEN,
    "qwen3_6": QWEN,
    "gemma4_v5": GEMMA,
    "gemma4_v10": GEMMA,
    "gptoss": HARMONY,
    "mistral_medium_3_5": MISTRAL,
    "glm4_7": GLM,
}
_PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get-weather", "parameters": {"type": "object", "properties": _PROPERTIES}},
    }
]


@functools.cache
def family_renderer(template, thinking=None):
    return Renderer(family_tokenizer(TEMPLATES[template], template), None, thinking)


def read_back(renderer, prompt, tokens, tools=TOOLS, **options):
    """The message that these tokens make, which must add up from what was streamed."""
    calls = ToolCallParser(tools, readers_of(renderer)) if tools else None
    text, stops = Detokenizer.for_model(renderer, prompt, calls=calls, **options), frozenset(renderer.stop_tokens(None))
    deltas = [text.add(token) for token in tokens if token not in stops and not text.stopped]
    deltas = list(filter(None, [*deltas, text.finish()]))
    assert "".join(delta.text for delta in deltas) == text.text
    assert "".join(delta.reasoning for delta in deltas) == text.reasoning
    made = [call(one.name, **json.loads(one.arguments)) for one in (calls.calls if calls else [])]
    more = {"reasoning_content": text.reasoning, "tool_calls": made}
    return assistant(text.text, **{key: value for key, value in more.items() if value})
