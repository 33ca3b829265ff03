"""The backend-neutral request for one reply."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..data.dialects.messages import Messages, Tools
from ..schema.chat import Reply, Sampling
from .metering import Meter


@dataclass(frozen=True)
class GenerationRequest:
    sampling: Sampling
    messages: Messages = field(default_factory=list)
    """As chat templates take them: a tool call's arguments are a mapping."""
    prompt: str | list[int] | None = None
    """In place of messages: text to continue, with no template and no system prompt."""
    # These five are as in OpenAI's protocol.
    tools: Tools | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """How many alternatives to give beside each token's log-probability; None for no log-probabilities."""
    continues: bool = False
    """Whether the reply goes on with the last message, which is the assistant's."""
    backend: str | None = None
    """The only one of the archetype's backends that may answer."""
    template_switches: Mapping[str, bool | int] = field(default_factory=dict)
    """Variables for the chat template."""
    logprobs_optional: bool = False
    """Whether a reply without them will do."""
    labels: Sequence[str] = ()
    """The reply is one of these, if it comes from the local engine or vLLM. Other servers cannot be bound so."""
    interactive: bool = True
    caller: str | None = None
    """Decides the side of a split. None for the engine's own work, which gets the live version and is not counted."""
    on_start: Callable[[Reply], None] = lambda _: None
    """Called with the reply's header, once, before any text. From then on no other backend takes over."""
    on_tokens: Callable[[list[tuple[int, float]]], None] | None = None
    """Called with the tokens that were sampled locally, each with its log-probability at the temperature."""
    meter: Meter = nullcontext

    @property
    def callable_tools(self) -> Tools:
        """Return the tools that `tool_choice` allows."""
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else self.tools or []
        name = self.tool_choice["function"]["name"]
        return [tool for tool in self.tools or [] if tool["function"]["name"] == name]

    @property
    def leaves_format_open(self) -> bool:
        """Tell whether a version's closed set of replies applies. A request's own format or tools win."""
        return self.prompt is None and not (
            self.response_format or self.callable_tools or self.labels or self.continues
        )

    @property
    def must_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("auto", "none")
