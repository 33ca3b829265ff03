"""Rows from prompts that the user has: the teacher answers them, or a batch has already."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ...common.errors import ConflictError, InvalidInputError
from ...common.operation import OperationContext
from ...data.index import asked_in
from ...schema.batches import Batch, BatchItemsQuery
from ...schema.generation import GeneratedRow, NewGenerationJob
from ...store.tables.batches import ROWS_AT_ONCE, BatchPrompt, BatchStore
from ..batches.prompts import PromptFile
from .checks import ReplyFormat
from .screening import Screen, prompt_key
from .source import Item, Source
from .teacher import Teacher


class _OneRowEach(Source):
    def pending(self, done: set[int], kept: Counter[str], rows: int | None) -> Iterator[Item]:
        return itertools.islice(self._new(done), None if rows is None else max(rows - kept.total(), 0))

    @abstractmethod
    def _new(self, done: set[int]) -> Iterator[Item]: ...


class Prompts(_OneRowEach):
    def __init__(self, file: PromptFile, teacher: Teacher, screen: Screen, task: OperationContext) -> None:
        self._file, self._teacher, self._screen, self._task = file, teacher, screen, task

    def _new(self, done: set[int]) -> Iterator[Item]:
        seen: set[int] = set()
        for number, prompt in enumerate(self._file.prompts(self._task.silent())):
            row = GeneratedRow(prompt=prompt.messages, question=asked_in({"prompt": prompt.messages}), row=prompt.row)
            key = prompt_key(row)
            # Known now, so that they are not paid for.
            if self._screen.is_in_suite(row.question):
                row.dropped = "in_suite"
            elif key in seen:
                row.dropped = "near_duplicate"
            seen.add(key)
            if number not in done:
                yield Item(number, [row].copy if row.dropped else partial(self._answer, number, prompt))

    def _answer(self, number: int, prompt: BatchPrompt) -> list[GeneratedRow]:
        row = self._teacher.answer(prompt.messages, number, tools=prompt.tools)
        row.row, row.held_out = prompt.row, prompt.held_out
        return [row]


def side_of(batch: Batch, teacher: str) -> int:
    """Return the index of the batch's target that is to be the teacher."""
    names = [pinned.target for pinned in batch.targets]
    found = [side for side, name in enumerate(names) if teacher in ("", name, name.partition("@")[0])]
    if len(found) != 1:
        raise InvalidInputError(f"Name the teacher: one of {', '.join(names)}, which answered batch {batch.id}.")
    if batch.status != "completed":
        raise ConflictError(f"Batch {batch.id} is not finished. Go on with `greenroom batch resume {batch.id}`.")
    return found[0]


class BatchReplies(_OneRowEach):
    def __init__(self, batches: BatchStore, request: NewGenerationJob) -> None:
        self._batches, self._batch = batches, batches.get(request.batch or 0)
        self._side = side_of(self._batch, request.teacher)
        self._format = ReplyFormat(request.labels, request.json_schema)

    def _new(self, done: set[int]) -> Iterator[Item]:
        for offset in range(0, self._batch.total, ROWS_AT_ONCE):
            for item in self._batches.items(self._batch, BatchItemsQuery(offset=offset, limit=ROWS_AT_ONCE)):
                number, side = divmod(item.index, len(self._batch.targets))
                if side != self._side or number in done or not (reply := item.reply):
                    continue
                row = self._format.row(item.prompt, reply, item.tools)
                row.row, row.held_out, row.confidence, row.error = (
                    item.row,
                    item.held_out,
                    reply.confidence,
                    reply.error,
                )
                row.dropped = "refused" if reply.error else row.dropped
                yield Item(number, [row].copy)
