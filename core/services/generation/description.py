"""Rows from a description: the teacher lists topics, writes messages on each in many styles, and answers them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...common.errors import GreenroomError
from ...data.dialects.messages import Messages
from ...data.index import folded
from ...rollouts.judge_prompts import quoted
from ...schema.generation import GeneratedRow, GenerationJob
from .checks import is_sound, label_in
from .source import Item, Source
from .teacher import TEXT, Teacher, UnusableReplyError

_SYSTEM = """You write realistic training data for an assistant that has this job:

{description}
{labels}{instructions}"""
_TOPICS = """List {count} different situations in which a user sends this assistant a message{label}.
Give each in a few words.{known}
Reply with JSON alone: an object whose "situations" is a list of texts."""
_MESSAGES = """Write {count} different messages that a user might send{label}.
The situation: {topic}
The style: {style}
{examples}Write only the user's own words, in the first person. Write no reply, and name no label.
Reply with JSON alone: an object whose "messages" is a list of objects, each with a "text"."""
STYLES = (
    "a short, plain question",
    "casual, in lower case",
    "polite and formal",
    "annoyed",
    "a few words, typed in a hurry",
    "two sentences that tell what happened",
    "unsure of the right words",
    "a direct request",
    "with a specific detail, such as a date or an amount",
)
# In a list of bare strings, a small model leaves many empty.
_MESSAGE = {"type": "object", "properties": {"text": TEXT}, "required": ["text"], "additionalProperties": False}
MESSAGES_AT_ONCE, _TOPICS_AT_ONCE, _MOST_TOPICS, _EXAMPLES_SHOWN = 4, 8, 120, 3
_PATIENCE = 4
"""A label is given up after this many times the requests that it would need if no row were dropped."""


class Description(Source):
    """An item is one request for messages. Its number is that of the request × the number of labels + the label's."""

    def __init__(
        self, job: GenerationJob, teacher: Teacher, save: Callable[[dict[str, list[str]]], None], concurrency: int
    ) -> None:
        """`save` stores the topics, so that a resumed job does not pay for them again."""
        self._request, self._teacher, self._save, self._concurrency = job.request, teacher, save, concurrency
        self._labels = job.request.labels or [""]
        self._topics = {label: list(job.topics.get(label, ())) for label in self._labels}
        self._exhausted: set[str] = set()

    def quotas(self, rows: int) -> dict[str, int]:
        each, rest = divmod(rows, len(self._labels))
        return {label: each + (index < rest) for index, label in enumerate(self._labels)}

    def pending(self, done: set[int], kept: Counter[str], rows: int | None) -> Iterator[Item]:
        width, wanted = len(self._labels), dict[str, list[int]]()
        for index, (label, quota) in enumerate(self.quotas(rows or 0).items()):
            numbers = range(index, width * _PATIENCE * (math.ceil(quota / MESSAGES_AT_ONCE) + 1), width)
            asked = len(done.intersection(numbers))
            each = max(kept[label] / asked, 1) if asked else MESSAGES_AT_ONCE
            new = (number for number in numbers if number not in done)
            if chosen := list(itertools.islice(new, math.ceil(max(quota - kept[label], 0) / each))):
                wanted[label] = chosen
        with ThreadPoolExecutor(self._concurrency, "topics") as threads:
            list(threads.map(self._list_topics, wanted, (numbers[-1] // width + 1 for numbers in wanted.values())))
        for number in sorted(number for numbers in wanted.values() for number in numbers):
            yield Item(number, partial(self._write, number))

    def _messages(self, task: str) -> Messages:
        request = self._request
        labels = f"\nIt gives each message one of these labels: {', '.join(request.labels)}.\n" * bool(request.labels)
        system = _SYSTEM.format(
            description=request.description, labels=labels, instructions=f"\n{request.instructions}"
        )
        return [{"role": "system", "content": system.strip()}, {"role": "user", "content": task}]

    def _list_topics(self, label: str, count: int) -> None:
        """Extend a label's topics to `count`, or as far as the teacher finds new ones."""
        topics, misses, said = self._topics[label], 0, ""
        while len(topics) < min(count, _MOST_TOPICS) and label not in self._exhausted:
            known = f" These are listed already: {quoted(topics)}" if topics else ""
            task = _TOPICS.format(count=_TOPICS_AT_ONCE, label=_with_label(label), known=known)
            try:
                seed = (len(topics) + misses) * len(self._labels) + self._labels.index(label)
                listed = self._teacher.write(self._messages(task), "situations", TEXT, _TOPICS_AT_ONCE, seed).values
            except UnusableReplyError as error:
                listed, said = [], error.row.error or error.row.reply
            new = {folded(topic): topic.strip()[:200] for topic in listed if is_sound(topic)}
            topics += (fresh := [topic for key, topic in new.items() if key not in set(map(folded, topics))])
            self._save(self._topics)
            if (misses := misses + (not fresh)) == 3:
                self._exhausted.add(label)
        if not topics:
            raise GreenroomError(
                f"{self._request.teacher} could not list topics{_with_label(label)}. It gave {said[:200]!r}. "
                "Choose a more capable teacher, or raise max_tokens if that was cut off."
            )

    def _write(self, number: int) -> list[GeneratedRow]:
        turn, index = divmod(number, len(self._labels))
        label = self._labels[index]
        topics = self._topics[label]
        topic, style = topics[turn % len(topics)], STYLES[(turn + turn // len(topics) + index) % len(STYLES)]
        task = _MESSAGES.format(
            count=MESSAGES_AT_ONCE,
            label=_with_label(label),
            topic=topic,
            style=style,
            examples=self._examples(label, turn),
        )
        try:
            written = self._teacher.write(self._messages(task), "messages", _MESSAGE, MESSAGES_AT_ONCE, number)
            rows = [self._row(text, label, number) for text in written.values]
        except UnusableReplyError as error:
            rows = [error.row]
        return [row.model_copy(update={"topic": topic, "style": style}) for row in rows]

    def _examples(self, label: str, turn: int) -> str:
        """Quote a few of the user's examples, other ones each time: the label's own, and those that have no label."""
        own = []
        for example in self._request.examples:
            name, _, text = example.partition(":")
            named = label_in(name, self._request.labels) if text.strip() else None
            own += [text.strip() if named else example] if named in (None, label) else []
        shown = [own[(turn + step) % len(own)] for step in range(min(_EXAMPLES_SHOWN, len(own)))]
        return f"Real messages look like these, which you do not repeat: {quoted(shown)}\n" if shown else ""

    def _row(self, written: object, label: str, number: int) -> GeneratedRow:
        text = written.get("text") if isinstance(written, dict) else written
        if not is_sound(text) or label_in(str(text), self._request.labels):
            return GeneratedRow(question=quoted(text), dropped="malformed")
        prompt = [{"role": "user", "content": str(text).strip()}]
        row = self._teacher.answer(prompt, number, task=f"Your job: {self._request.description}")
        # It is labelled again with no hint, as a message that was written for one label often suits another.
        if label and not row.dropped and row.reply != label:
            row.dropped = "other_label"
        return row


def _with_label(label: str) -> str:
    return f" that gets the label {quoted(label)}" if label else ""
