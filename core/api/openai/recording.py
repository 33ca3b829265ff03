"""Record replies on /v1 as trajectories, for an archetype that has recording on."""

import contextlib
import json
import logging
from typing import Any

from ...common.errors import explain
from ...common.windows import now_ms
from ...schema.chat import Reply, ToolCall
from ...schema.trajectories import ModelCall, NewTrajectory, TrajectoryStep
from ...serving.request import GenerationRequest
from ...store.store import Store
from .requests import ChatCompletionRequest, OpenAIRequest

log = logging.getLogger(__name__)


def record(
    store: Store, body: OpenAIRequest, completion: str, index: int, choice: GenerationRequest, reply: Reply
) -> None:
    """Store a reply before the caller gets its end. A reply is worth more than its record, so this never raises."""
    try:
        if reply.finish_reason not in ("cancelled", "error") and store.archetypes.is_recording(reply.archetype):
            store.trajectories.add(_trajectory(body, completion, index, choice, reply))
    except Exception as error:
        log.exception("Recording failed")
        store.events.note("trajectory", f"A reply of {reply.archetype} was not recorded. {explain(error)}")


def _trajectory(
    body: OpenAIRequest, completion: str, index: int, choice: GenerationRequest, reply: Reply
) -> NewTrajectory:
    labels = body.metadata if isinstance(body, ChatCompletionRequest) and isinstance(body.metadata, dict) else {}
    said = {message["role"]: message["content"] for message in choice.messages}
    call = ModelCall(
        model=reply.model or reply.backend,
        model_version=reply.version,
        system_prompt=said.get("system", ""),
        user_prompt=said.get("user", "") if choice.prompt is None else str(choice.prompt),
        response=reply.text,
        reasoning=reply.reasoning or None,
        temperature=choice.sampling.temperature,
        max_tokens=choice.sampling.max_tokens,
        latency_ms=reply.latency_ms,
        purpose="response",
    )
    # The choices for one prompt answer the same thing.
    together = f"{completion}-prompt-{index // body.n}" if body.n > 1 else None
    split = {} if reply.split is None else {"greenroom_split": reply.split}
    return NewTrajectory(
        trajectory_id=f"{completion}-{index}" if index else completion,
        archetype=reply.archetype,
        agent_id=_label(body.user),
        scenario_id=_label(labels.get("scenario_id") or labels.get("scenarioId")) or together,
        episode_id=_label(labels.get("episode_id") or labels.get("episodeId")),
        source="api",
        start_time=max(now_ms() - round(reply.latency_ms), 0),
        end_time=now_ms(),
        steps=[TrajectoryStep(step_number=0, llm_calls=[call])],
        messages=_messages(choice, reply) if choice.prompt is None else [],
        tools=choice.tools or [],
        metadata=labels | reply.model_dump(include={"backend", "adapter_sha256", "finish_reason"}) | split,
        metrics=reply.model_dump(include={"tokens", "prompt_tokens"}),
        # Text that was continued with no template would be learned as a chat.
        is_training_data=choice.prompt is None,
    )


def _label(value: Any) -> str | None:
    printable = "".join(character for character in str(value)[:500] if character >= " ")
    return None if value is None else printable or None


def _messages(choice: GenerationRequest, reply: Reply) -> list[dict[str, Any]]:
    """Return the conversation with this reply. Its reward is for this one, so earlier replies get weight 0."""
    history = [message | {"weight": 0} if message["role"] == "assistant" else message for message in choice.messages]
    extras = {"reasoning_content": reply.reasoning.strip(), "tool_calls": [_call(call) for call in reply.tool_calls]}
    return [*history, {"role": "assistant", "content": reply.text, **{key: v for key, v in extras.items() if v}}]


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments
    # Another server may pass on arguments that are not JSON.
    with contextlib.suppress(ValueError):
        arguments = json.loads(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
