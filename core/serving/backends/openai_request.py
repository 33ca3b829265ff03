"""Write a `GenerationRequest` in OpenAI's protocol, allowing for the differences between servers."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

from ...common.errors import InvalidInputError
from ...data.dialects.messages import Messages
from ...data.rendering import with_system_prompt
from ...schema.backends import BackendSetup
from ...schema.chat import UNLIMITED
from ...schema.settings import Settings
from ..request import GenerationRequest
from .server import ModelCard

_LM_STUDIO = "organization_owner"
"""Whom LM Studio names as the owner of every model."""


def refuse_what_it_lacks(setup: BackendSetup, request: GenerationRequest) -> None:
    """Refuse a request for what the hosted service does not offer, before anything is sent to it."""
    asked = {
        "text completions": request.prompt is not None,
        "logprobs": request.top_logprobs is not None,
        "logit_bias": bool(request.logit_bias),
        "top_k": bool(request.sampling.top_k),
        "min_p": bool(request.sampling.min_p),
        "repetition_penalty": request.sampling.repetition_penalty not in (None, 1),
    }
    if setup.kind == "hosted" and (lacking := [what for what, wanted in asked.items() if wanted]):
        raise InvalidInputError(
            f"{setup.name} does not offer {' or '.join(lacking)}. Ask without, or use another backend."
        )


def reply_limit(request: GenerationRequest, settings: Settings, setup: BackendSetup) -> int | None:
    """Return the reply's token limit, or None for the server's own. A quota can only be kept with a limit."""
    if request.sampling.max_tokens == UNLIMITED:
        return settings.max_tokens if setup.has_quota else None
    return request.sampling.max_tokens or settings.max_tokens


def request_for(
    request: GenerationRequest, system_prompt: str, settings: Settings, setup: BackendSetup, card: ModelCard
) -> tuple[str, dict[str, Any]]:
    """Return the request's path and its body, without `model`."""
    sampling, hosted = request.sampling, setup.kind == "hosted"
    body: dict[str, Any] = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": settings.temperature if sampling.temperature is None else sampling.temperature,
        "top_p": sampling.top_p,
    }
    # These two would fill in limits of their own; a stricter server would refuse the keys.
    if setup.kind == "vllm":
        body["top_k"] = -1
    elif card.owned_by == "llamacpp":
        body |= {"top_k": 0, "min_p": 0}
    optional = {
        "max_completion_tokens" if hosted else "max_tokens": reply_limit(request, settings, setup),
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty" if setup.kind == "vllm" else "repeat_penalty": not hosted and sampling.repetition_penalty,
        "stop": sampling.stop,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()},
        "response_format": _response_format(request.response_format, card),
    }
    body |= {key: value for key, value in optional.items() if value}
    if sampling.seed is not None:
        body["seed"] = sampling.seed
    # llama-server takes no alternatives to mean no log-probabilities at all.
    alternatives = None if request.top_logprobs is None else max(request.top_logprobs, 1)
    if request.prompt is not None:
        return "/completions", body | {"prompt": request.prompt} | ({"logprobs": alternatives} if alternatives else {})
    if alternatives:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    body["messages"] = _messages(with_system_prompt(request.messages, system_prompt), hosted)
    return "/chat/completions", body | _tools(request, setup) | _template_options(request, setup, card)


def _response_format(wanted: Mapping[str, Any] | None, card: ModelCard) -> dict[str, Any] | None:
    if not wanted or wanted["type"] == "text":
        return None
    if wanted["type"] == "json_object" and card.owned_by == _LM_STUDIO:
        # It takes only a schema.
        return {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "object"}}}
    return dict(wanted)


def _template_options(request: GenerationRequest, setup: BackendSetup, card: ModelCard) -> dict[str, Any]:
    """Return the fields for thinking and for continuing. Only vLLM and llama-server take a template's variables."""
    thinking = request.sampling.thinking
    effort = {"reasoning_effort": thinking} if thinking not in (None, "on", "off") else {}
    if setup.kind != "vllm" and card.owned_by != "llamacpp":
        if request.continues or request.template_switches:
            what = "continue a reply" if request.continues else "set a chat template's variables"
            raise InvalidInputError(f"{setup.name} cannot {what}. Ask without that, or use another backend.")
        # The hosted model always thinks.
        return {"reasoning_effort": "low" if setup.kind == "hosted" else "none"} if thinking == "off" else effort
    switches = ({"enable_thinking": thinking != "off"} if thinking else {}) | effort | dict(request.template_switches)
    options: dict[str, Any] = {"chat_template_kwargs": switches} if switches else {}
    # llama-server goes on with a last message of the assistant's unasked.
    if request.continues and setup.kind == "vllm":
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    return options


def _tools(request: GenerationRequest, setup: BackendSetup) -> dict[str, Any]:
    tools, choice = request.tools, request.tool_choice
    if not tools:
        return {}
    if isinstance(choice, Mapping) and setup.kind == "openai":
        # llama-server and LM Studio cannot be given a function by name. This asks the same of them.
        tools, choice = request.callable_tools, "required"
    return {
        "tools": tools,
        "tool_choice": choice if isinstance(choice, str) else dict(choice),
        "parallel_tool_calls": request.parallel_tool_calls,
    }


def _messages(messages: Messages, hosted: bool) -> Messages:
    """Convert messages from the templates' form to the protocol's, which wants call ids and arguments as text."""
    kept = ("role", "content") if hosted else ("role", "content", "name", "reasoning_content")
    unanswered: deque[str] = deque()
    converted = []
    for place, message in enumerate(messages):
        plain = {key: message[key] for key in kept if key in message}
        if calls := message.get("tool_calls"):
            plain["tool_calls"] = [_call(call, f"call_{place}_{number}") for number, call in enumerate(calls)]
            unanswered = deque(call["id"] for call in plain["tool_calls"])
        if message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else f"call_{place}"
            plain["tool_call_id"] = message.get("tool_call_id") or in_order
        converted.append(plain)
    return converted


def _call(call: Mapping[str, Any], spare_id: str) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": call.get("id") or spare_id,
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }
