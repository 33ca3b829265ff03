"""Requests, replies and saved conversations."""

from typing import Annotated, Literal

from pydantic import Field

from ..common.operation import Delta, TokenChance
from ..common.records import Input, Record, RowId

MOST_SIDES = 4
"""How many may answer one prompt side by side."""
Thumb = Literal["up", "down"]


class Message(Input):
    role: Literal["system", "user", "assistant"]
    content: str


class Sampling(Input):
    temperature: float | None = Field(
        default=None, ge=0, le=5, description="0 is greedy. Left out: the version's, else the setting."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="Left out: the setting.")
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0, description="0 keeps every token.")
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[], description="The reply ends before these.")
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)


class CallerOptions(Sampling):
    user: str | None = Field(
        default=None, max_length=500, description="Who asks. A caller stays on its side of a gradual or test release."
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
    targets: list[str] = Field(default=[], max_length=MOST_SIDES, description="Left out: whoever was asked before.")


class EditMessageRequest(RegenerateRequest):
    text: str


class ToolCall(Record):
    id: str
    name: str
    arguments: str = Field(description="JSON text.")


class Reply(Record):
    archetype: str
    text: str = ""
    reasoning: str = Field(default="", description="What the model wrote inside a leading <think> block.")
    tool_calls: list[ToolCall] = []
    logprobs: list[TokenChance] | None = Field(default=None, description="One for each token, if asked for.")
    version: str | None = None
    run: int | None = Field(default=None, description="For NAME@training: the run whose weights answered.")
    step: int | None = Field(default=None, description="For NAME@training: the steps that they had taken.")
    split: int | None = Field(default=None, description="The gradual or test release that chose the version.")
    model: str | None = Field(default=None, description="The base model.")
    backend: str = "local"
    adapter_sha256: str | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = Field(default=0, description="Of the prompt, those that did not have to be read again.")
    latency_ms: float = 0
    first_token_ms: float | None = None
    tokens_per_second: float | None = None
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled", "error"] = "stop"
    fallback: str | None = Field(default=None, description="Why something other than the version asked for answered.")
    error: str | None = Field(default=None, description="Set only in a batch; a single request raises.")

    @property
    def is_cut_off(self) -> bool:
        """It reached the length limit, or was stopped, before the model had ended it."""
        return self.finish_reason in ("length", "cancelled")


class SideDelta(Delta):
    """News of one among several replies that stream at once."""

    side: int = Field(description="Its place among the targets, from 0.")
    reply: Reply | None = Field(default=None, description="Before any text, who answers; at the end, the whole reply.")
    ended: bool = False


class Turn(Record):
    role: Literal["system", "user", "assistant"]
    content: str
    time: float
    reply: Reply | None = None
    id: int | None = None
    target: str | None = Field(default=None, description="Who was asked for this reply.")
    sides: list["Turn"] = Field(default=[], description="The replies given side by side here, this one among them.")
    picked: bool = Field(default=False, description="The user preferred this reply to those beside it.")
    thumb: Thumb | None = None
    correction: str | None = Field(default=None, description="What the user says that this reply should have been.")
    takes: list[int] = Field(
        default=[], description="If it was edited or regenerated: every turn that has stood here, oldest first."
    )


class Rating(Input):
    thumb: Thumb | None = Field(description="Null takes it back.")


class Correction(Input):
    text: str | None = Field(description="Null takes it back.")


class ConversationTitle(Input):
    title: str = Field(default="", max_length=200, description="Empty: taken from the first message.")


class Conversation(Record):
    id: int
    title: str
    target: str | None = Field(description="Who was last spoken to.")
    targets: list[str] = Field(default=[], description="The same, with any who answered beside it.")
    updated_at: float
    turns: list[Turn] = Field(default=[], description="Those that it continues from. Empty in a listing.")


class ConversationSearch(Input):
    text: str = Field(max_length=1000, description="Plain text; case is ignored.")
    limit: int | None = Field(default=None, ge=1, description="Left out: every match.")


class ConversationMatch(Record):
    conversation: Conversation
    count: int = Field(description="Turns that hold the text; 0 if only the title does.")
    turn: int | None = Field(default=None, description="The first of them; a replaced one only if there is no other.")
    replaced: bool = Field(default=False, description="That turn is out of view until it is restored.")
    excerpt: str = ""


class ConversationExportRequest(Input):
    conversations: list[RowId] | None = Field(default=None, description="Left out: all of them.")
    format: Literal["markdown", "jsonl"] = "markdown"


class Written(Record):
    """A file of conversations, or of a batch's results."""

    id: str = Field(description="Fetch it once, from /api/exports/ID.")
    rows: int
    warnings: list[str]
