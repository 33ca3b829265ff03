"""Chat and text completion requests, and their conversion to a `GenerationRequest` for each choice."""

# Pydantic copies defaults; ruff cannot see that these classes are models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ...schema.chat import UNLIMITED, MinP, RepetitionPenalty, Sampling, Thinking
from ...serving.request import GenerationRequest
from .fields import ANY_VALUE, Fields, refusal
from .messages import ChatMessage, Tool, for_template

MOST_CHOICES = 128
_SEEDS = 2**63
# A nucleus of nothing is the likeliest token alone.
_LEAST_TOP_P = 1e-9

Prompt = str | list[int]
Stops = Annotated[
    list[str], Field(max_length=64), BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
]
# llama.cpp's and LM Studio's clients send -1 for no limit.
MaxTokens = Annotated[int, Field(ge=1), BeforeValidator(lambda count: UNLIMITED if count == -1 else count)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_THINKING: dict[Effort, Thinking] = {
    "none": "off",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class StreamOptions(Fields):
    harmless = {"include_obfuscation": ANY_VALUE}

    include_usage: bool = False


class OpenAIRequest(Fields):
    model: str
    user: Any = Field(default=None, description="Decides the side of a split. Kept only while recording.")
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: MaxTokens | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, description="Not OpenAI's. Other servers take 0 or -1 for every token.")
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    seed: int | None = None
    stop: Stops = []
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}

    def _samplings(self, max_tokens: int | None, thinking: Thinking | None = None) -> list[Sampling]:
        """Return the sampling settings of each choice."""
        return [
            Sampling(
                max_tokens=max_tokens,
                temperature=self.temperature,
                top_p=max(self.top_p, _LEAST_TOP_P),
                top_k=max(self.top_k, 0),
                seed=None if self.seed is None else (self.seed + choice) % _SEEDS,
                stop=list(filter(None, self.stop)),
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                thinking=thinking,
            )
            for choice in range(self.n)
        ]


class ChatCompletionRequest(OpenAIRequest):
    harmless = {
        # Labels for OpenAI's own records and routing.
        **dict.fromkeys(("safety_identifier", "prompt_cache_key", "store"), ANY_VALUE),
        "service_tier": ("auto", "default"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "prompt_cache_retention": ("in_memory",),
        "prompt_cache_options": ({}, {"mode": "implicit"}),
        "functions": ([],),
        "function_call": ("none",),
        **dict.fromkeys(("audio", "moderation", "prediction", "web_search_options"), ()),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    metadata: Any = Field(default=None, description="Labels, kept only by an archetype that is recording.")
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    reasoning_effort: Effort | None = None
    # These three are vLLM's.
    chat_template_kwargs: dict[str, Any] = Field(default={}, max_length=32)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("tool_choice")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        match choice:
            case "none" | "auto" | "required" | {"type": "function", "function": {"name": str()}}:
                return choice
        raise ValueError('must be "none", "auto", "required" or {"type": "function", "function": {"name": …}}.')

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, wanted: dict[str, Any]) -> dict[str, Any]:
        match wanted:
            case {"type": "json_schema", "json_schema": {"schema": dict()}}:
                return wanted
            case {"type": "text" | "json_object", **rest} if not any(rest.values()):
                return wanted
        raise ValueError('must be of type "text", "json_object", or "json_schema" with json_schema.schema given.')

    def choices(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "set logprobs to true as well.")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise refusal("max_tokens", "it differs from max_completion_tokens. Give one of the two.")
        self._check_tools()
        self._check_continuation()
        thinking, switches = self._template_options()
        messages, tools = for_template(self.messages), [tool.for_template() for tool in self.tools]
        return [
            GenerationRequest(
                sampling,
                messages,
                tools=tools or None,
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
                response_format=self.response_format if "response_format" in self.model_fields_set else None,
                logit_bias=self.logit_bias,
                top_logprobs=self.top_logprobs if self.logprobs else None,
                continues=self.continue_final_message,
                template_switches=switches,
            )
            for sampling in self._samplings(self.max_completion_tokens or self.max_tokens, thinking)
        ]

    def _template_options(self) -> tuple[Thinking | None, dict[str, bool | int]]:
        """Return how much to think, and the template's other variables."""
        switches = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        effort = switches.pop("reasoning_effort", self.reasoning_effort)
        thinks = [switches.pop(name) for name in ("enable_thinking", "thinking") if name in switches]
        # Text would become part of the template.
        if effort not in (None, *_THINKING) or not all(isinstance(one, int) for one in (*thinks, *switches.values())):
            raise refusal("chat_template_kwargs", "give true, false or a whole number, or a level of reasoning_effort.")
        if not all(thinks):
            return "off", switches
        return _THINKING[effort] if effort else "on" if thinks else None, switches

    def _check_continuation(self) -> None:
        if self.add_generation_prompt == self.continue_final_message:
            raise refusal("add_generation_prompt", "it is false only with continue_final_message. Leave it out.")
        if not self.continue_final_message:
            return
        if len(self.messages) < 2 or (last := self.messages[-1]).role != "assistant" or last.tool_calls:
            raise refusal("continue_final_message", "the last message must be the assistant's text, after a prompt.")
        if self.response_format["type"] != "text" or (self.tools and self.tool_choice != "none"):
            raise refusal("continue_final_message", "a reply that is continued can have no response_format or tools.")

    def _check_tools(self) -> None:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise refusal("tools", "two functions have the same name. Rename one.")
        if self.tool_choice == "required" and not names:
            raise refusal("tool_choice", "a call is required, but there are no tools. Give some.")
        if isinstance(self.tool_choice, dict) and (name := self.tool_choice["function"]["name"]) not in names:
            raise refusal("tool_choice", f"{name!r:.80} is not among the tools. Name one that is.")


class CompletionRequest(OpenAIRequest):
    harmless = {"suffix": ("",)}

    prompt: list[Prompt]
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _off(cls, count: Any) -> Any:
        return None if count is False else count

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))

        prompts = [given] if is_prompt(given) else given
        if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
            raise ValueError("must be text, a list of token numbers, or a list of either.")
        return prompts

    def choices(self) -> list[GenerationRequest]:
        """Return the choices of the first prompt, then those of the next."""
        if self.best_of not in (None, 1, self.n):
            raise refusal("best_of", "Greenroom cannot rank completions. Ask for n of them with logprobs, and choose.")
        if self.echo and (self.logprobs is not None or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise refusal("echo", "only a prompt of text can be echoed, and without logprobs. Leave one of them out.")
        if self.n * len(self.prompt) > MOST_CHOICES:
            raise refusal("prompt", f"n times the number of prompts may be {MOST_CHOICES} at most. Send fewer.")
        return [
            GenerationRequest(sampling, prompt=prompt, logit_bias=self.logit_bias, top_logprobs=self.logprobs)
            for prompt in self.prompt
            for sampling in self._samplings(self.max_tokens)
        ]
