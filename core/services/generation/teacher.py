"""Asks a generation job's teacher, under the job's caps, and turns its replies into rows."""

import json
import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ...common.errors import ConflictError, InvalidInputError
from ...common.json_replies import read_json_reply
from ...common.operation import OperationContext
from ...data.dialects.messages import Messages, Tools
from ...data.index import asked_in
from ...rollouts.caps import Caps
from ...schema.chat import Reply, Sampling
from ...schema.generation import DropCause, GeneratedRow, GenerationJob
from ...schema.names import Target
from ...serving.dispatcher import Dispatcher
from ...serving.request import GenerationRequest
from ...serving.resolve import ResolvedModel, resolve
from ...store.store import Store
from ..batches.service import fingerprint
from .checks import ReplyFormat, label_in

_MAX_TOKENS = 2048
"""Generous, as a teacher may reason first, and a low limit would keep only the short answers."""
TEXT: dict[str, Any] = {"type": "string", "maxLength": 1000}
"""The schema of a text that it writes. With no limit, one that falls into a loop holds the job up for minutes."""
_MOST_DEMONSTRATED = 12
_VERDICTS = ("yes", "no")


class UnusableReplyError(Exception):
    """A reply that gives no row."""

    def __init__(self, row: GeneratedRow) -> None:
        super().__init__(row.dropped)
        self.row = row


class WrittenList(NamedTuple):
    values: list[Any]
    model: str | None


class Teacher:
    """A job's teacher. Its methods may be called from several threads."""

    def __init__(self, store: Store, dispatcher: Dispatcher, job: GenerationJob, task: OperationContext) -> None:
        self._store, self._dispatcher, self._job, self._task = store, dispatcher, job, task
        self._request, self._target = job.request, Target.parse(job.request.teacher)
        self._meter = Caps.of_generation(store, job.id, task).meter
        self._format = ReplyFormat(job.request.labels, job.request.json_schema)
        # With a second backend, a refusal of log-probabilities would hand the work to another model.
        self._asks_logprobs = len(store.archetypes.backends(self._target.name)) == 1

    def _unchanged(self) -> ResolvedModel:
        route = resolve(self._store, self._target)
        if fingerprint(route) != self._job.fingerprint:
            raise ConflictError(
                f"The weights, base model, quantization or system prompt of {self._request.teacher} have changed "
                "since the job began. Undo the change and resume, or start a new job."
            )
        return route

    def _ask(self, messages: Messages, temperature: float | None, item: int, **options: Any) -> Reply:
        self._unchanged()
        self._task.check()
        max_tokens = self._request.max_tokens or max(_MAX_TOKENS, self._store.settings.current.max_tokens)
        # Items draw differently from one another, but the same however often the job is resumed.
        sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=(self._request.seed + item) % 2**31)
        request = GenerationRequest(sampling, messages, interactive=False, meter=self._meter, **options)
        try:
            reply = self._dispatcher.reply(self._target, request, self._task.without_deltas())
        except InvalidInputError as error:
            if error.param == "response_format":
                raise
            if request.top_logprobs is None:
                raise UnusableReplyError(GeneratedRow(dropped="refused", error=str(error))) from None
            reply = self._ask(messages, temperature, item, **options | {"top_logprobs": None})
            self._asks_logprobs = False
        if reply.finish_reason == "cancelled":
            self._task.check()
        return reply

    def write(
        self, messages: Messages, key: str, each: dict[str, Any], count: int, item: int, temperature: float = 0.8
    ) -> WrittenList:
        """Have it write a JSON object whose `key` lists `count` values, each of the schema `each`."""
        listed = {"type": "array", "items": each, "minItems": count, "maxItems": count}
        schema = {"type": "object", "properties": {key: listed}, "required": [key], "additionalProperties": False}
        reply = self._ask(messages, temperature, item, response_format=_response_format(schema))
        value = read_json_reply(reply.text)
        # Not every server enforces a schema.
        values = value.get(key) if isinstance(value, dict) else value
        if reply.is_cut_off or not (isinstance(values, list) and values):
            raise UnusableReplyError(GeneratedRow(dropped="cut" if reply.is_cut_off else "malformed", reply=reply.text))
        return WrittenList([None if _was_closed(one) else one for one in values[:count]], reply.model)

    def doubt(self, messages: Messages, item: int) -> DropCause | None:
        """Ask whether a passage supports an answer. Returns None for a yes, and otherwise why the row is dropped."""
        reply = self._ask(messages, 0, item, labels=_VERDICTS)
        verdict = label_in(re.split(r"[\s,]", reply.text.strip())[0], _VERDICTS)
        if verdict is None:
            return "cut" if reply.is_cut_off else "malformed"
        return None if verdict == "yes" else "unsupported"

    def answer(self, prompt: Messages, item: int, *, tools: Tools | None = None, task: str = "") -> GeneratedRow:
        """Have it reply to a prompt, within the job's labels or schema. `task` is added to its instructions."""
        labels, schema = self._request.labels, self._request.json_schema
        options: dict[str, Any] = {"labels": labels, "tools": None if self._format.is_closed else tools}
        if schema is not None:
            options["response_format"] = _response_format(schema)
        if self._asks_logprobs:
            options |= {"top_logprobs": 0, "logprobs_optional": True}
        messages = self._instructed(prompt, task)
        try:
            reply = self._ask(messages, 0 if self._format.is_closed else None, item, **options)
        except UnusableReplyError as error:
            return error.row.model_copy(update={"question": asked_in({"prompt": prompt})})
        row = self._format.row(prompt, reply, options["tools"])
        row.confidence = _confidence(reply, labels)
        return row

    def _instructed(self, prompt: Messages, task: str) -> Messages:
        route = self._unchanged()
        # A version that was trained on the task does best with the prompt that it learned.
        knows_task = route.closed and set(self._request.labels) <= set(route.closed.labels)
        wanted = "" if knows_task and self._request.json_schema is None else self._format_instruction()
        if not (added := [part for part in (task, self._request.instructions, wanted) if part]):
            return prompt
        has_own = prompt[0]["role"] == "system"
        system = prompt[0]["content"] if has_own else route.system_prompt
        opening = {"role": "system", "content": "\n\n".join([system, *added]).strip()}
        return [opening, *_demonstrations(self._request.labels if wanted else ()), *prompt[has_own:]]

    def _format_instruction(self) -> str:
        if labels := self._request.labels:
            listed = "\n".join(f"- {label}" for label in labels)
            return f"Classify the user's message. Do not answer it. Reply with exactly one of these labels:\n{listed}"
        if (schema := self._request.json_schema) is not None:
            return f"Reply with JSON alone, which fits this schema:\n{json.dumps(schema, ensure_ascii=False)}"
        return ""


def _was_closed(value: Any) -> bool:
    """Tell whether a grammar has ended one of a value's texts at the limit, in mid-sentence."""
    texts = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(text, str) and len(text) == TEXT["maxLength"] for text in texts)


def _demonstrations(labels: Sequence[str]) -> Messages:
    """Return turns in which labels' own words get those labels. Without any, a small model answers the message."""
    shown = labels[:: math.ceil(len(labels) / _MOST_DEMONSTRATED) or 1]
    turns = ((("user", re.sub(r"[_-]+", " ", label)), ("assistant", label)) for label in shown)
    return [{"role": role, "content": text} for pair in turns for role, text in pair]


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def _confidence(reply: Reply, labels: Sequence[str]) -> float | None:
    """Return a label's probability or, so that length does not decide, the geometric mean of a reply's tokens'."""
    if reply.confidence is not None or not reply.logprobs:
        return reply.confidence
    logprobs = [token.logprob for token in reply.logprobs]
    return math.exp(sum(logprobs) if labels else fmean(logprobs))
