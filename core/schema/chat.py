"""Chat requests, replies and saved conversations."""

from typing import Annotated, Literal

from pydantic import Field

from ..common.operation import Delta, TokenChance
from ..common.records import Input, Record, RowId

MOST_SIDES = 4
"""The maximum number of targets that answer one prompt side by side."""
Thumb = Literal["up", "down"]
Thinking = Literal["off", "on", "low", "medium", "high"]
MinP = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.1, le=10)]
UNLIMITED = 2**31 - 1
"""As `max_tokens`: until the context is full."""


class Message(Input):
    role: Literal["system", "user", "assistant"]
    content: str


class Sampling(Input):
    temperature: float | None = Field(
        default=None, ge=0, le=5, description="0 is greedy. Default: the version's, else the setting."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="Default: the max_tokens setting.")
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0, description="0 keeps every token.")
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[], description="Text that ends the reply.")
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    # These three default to the archetype's.
    min_p: MinP | None = Field(default=None, description="Drop tokens under this share of the likeliest's chance.")
    repetition_penalty: RepetitionPenalty | None = Field(default=None, description="Above 1, discourages repeats.")
    thinking: Thinking | None = Field(default=None, description="Whether, or how hard, a reasoning model thinks.")


class CallerOptions(Sampling):
    user: str | None = Field(
        default=None, max_length=500, description="The caller's id. In a gradual or test release it keeps one version."
    )


class ChatRequest(CallerOptions):
    target: str
    messages: list[Message] = Field(min_length=1)
    conversation: RowId | None = Field(default=None, description="Continue this saved conversation and add to it.")


class CompareRequest(CallerOptions):
    targets: list[str] = Field(min_length=1, max_length=MOST_SIDES)
    messages: list[Message] = Field(min_length=1)
    conversation: RowId | None = Field(default=None, description="Continue this saved conversation and add to it.")


class RegenerateRequest(CallerOptions):
    targets: list[str] = Field(default=[], max_length=MOST_SIDES, description="Default: the same targets as before.")


class EditMessageRequest(RegenerateRequest):
    text: str


class ToolCall(Record):
    id: str
    name: str
    arguments: str = Field(description="JSON text.")


class Reply(Record):
    archetype: str
    text: str = ""
    reasoning: str = Field(default="", description="What the model thought before its reply.")
    tool_calls: list[ToolCall] = []
    logprobs: list[TokenChance] | None = Field(default=None, description="One for each token, if asked for.")
    confidence: float | None = Field(default=None, description="For a label: the probability that the model gave it.")
    version: str | None = None
    run: int | None = Field(
        default=None, description="For NAME@training or a checkpoint: the run whose weights answered."
    )
    step: int | None = Field(default=None, description="The step of those weights.")
    split: int | None = Field(default=None, description="The gradual or test release that chose the version.")
    model: str | None = Field(default=None, description="The base model.")
    backend: str = "local"
    adapter_sha256: str | None = None
    tokens: int = 0
    reasoning_tokens: int = Field(default=0, description="Those of its tokens that were reasoning, if that is known.")
    prompt_tokens: int = 0
    cached_tokens: int = Field(default=0, description="Prompt tokens that were served from the prefix cache.")
    context_length: int | None = Field(default=None, description="In tokens, if the backend says what it is.")
    latency_ms: float = 0
    first_token_ms: float | None = None
    tokens_per_second: float | None = None
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled", "error"] = "stop"
    fallback: str | None = Field(default=None, description="Why something other than the version asked for answered.")
    error: str | None = Field(default=None, description="Set only in a batch; a single request raises.")

    @property
    def is_cut_off(self) -> bool:
        """Tell whether the length limit or a cancel ended the reply before the model did."""
        return self.finish_reason in ("length", "cancelled")

    @property
    def context_use(self) -> tuple[int, int] | None:
        """Return the tokens of the prompt and the reply, and the context's length, if the backend gave both."""
        known = self.prompt_tokens and self.context_length
        return (self.prompt_tokens + self.tokens, self.context_length or 0) if known else None

    @property
    def text_to_continue(self) -> str:
        """Return the text without the half of a character that a cut may have left."""
        return self.text.removesuffix("\ufffd")

    def why_not_continued(self) -> str | None:
        """Return why this reply cannot be continued, or None if it can."""
        if not self.is_cut_off:
            return "This reply was not cut off, so there is nothing to continue. Send a message, or regenerate it."
        if self.text_to_continue.strip():
            return None
        if self.reasoning.strip():
            return (
                "This reply was cut off in its reasoning, which cannot be continued. "
                "Regenerate it with a higher token limit, or with thinking off."
            )
        return "This reply was cut off before it had any text. Regenerate it."


class SideDelta(Delta):
    """A delta of one of several replies that stream side by side."""

    side: int = Field(description="The index of its target, from 0.")
    reply: Reply | None = Field(default=None, description="The header before any text; the whole reply at the end.")
    ended: bool = False


class Turn(Record):
    role: Literal["system", "user", "assistant"]
    content: str
    time: float
    reply: Reply | None = None
    id: int | None = None
    target: str | None = Field(default=None, description="The target that was asked for this reply.")
    sides: list["Turn"] = Field(default=[], description="The replies given side by side here, this one among them.")
    picked: bool = Field(default=False, description="The user preferred this reply to those beside it.")
    thumb: Thumb | None = None
    correction: str | None = Field(default=None, description="What the user says that this reply should have been.")
    takes: list[int] = Field(default=[], description="If edited or regenerated: each alternative's id, oldest first.")


class Rating(Input):
    thumb: Thumb | None = Field(description="Null removes the rating.")


class Correction(Input):
    text: str | None = Field(description="Null removes the correction.")


class ConversationTitle(Input):
    title: str = Field(default="", max_length=200, description="Empty: taken from the first message.")


class Conversation(Record):
    id: int
    title: str
    target: str | None = Field(description="The target of the latest reply.")
    targets: list[str] = Field(default=[], description="That target, and any that answered side by side with it.")
    updated_at: float
    turns: list[Turn] = Field(default=[], description="The turns of its current branch. Empty in a listing.")


class ConversationSearch(Input):
    text: str = Field(max_length=1000, description="Plain text; case is ignored.")
    limit: int | None = Field(default=None, ge=1, description="Default: every match.")


class ConversationMatch(Record):
    conversation: Conversation
    count: int = Field(description="Turns that hold the text; 0 if only the title does.")
    turn: int | None = Field(default=None, description="The first match, preferring the current branch.")
    replaced: bool = Field(default=False, description="Whether that turn is off the current branch.")
    excerpt: str = ""


class ConversationExportRequest(Input):
    conversations: list[RowId] | None = Field(default=None, description="Default: all of them.")
    format: Literal["markdown", "jsonl"] = "markdown"


class Written(Record):
    """An exported file of conversations, or of a batch's results."""

    id: str = Field(description="Fetch it once, from /api/exports/ID.")
    rows: int
    warnings: list[str]
