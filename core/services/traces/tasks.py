"""Any kind of data as tasks, each with the response that rewards compare with."""

import itertools
import json
from collections.abc import Iterator

from ...common.operation import OperationContext
from ...data.dialects.messages import conversation, holds_messages
from ...data.dialects.values import BadRowError, is_blank
from ...data.manager import DatasetManager
from ...data.readers.records import column_key
from ...schema.traces import NewTraces
from ...store.tables.batches import BatchPrompt
from ..batches.prompts import REFERENCE, PromptFile


class TaskFile(PromptFile):
    def __init__(self, library: DatasetManager, request: NewTraces, task: OperationContext) -> None:
        super().__init__(library, request.dataset, request.map, task)
        self._limit = request.limit

    def tasks(self, task: OperationContext) -> Iterator[BatchPrompt]:
        return itertools.islice(self.prompts(task), self._limit)

    def reference(self, prompt: BatchPrompt) -> str | None:
        cells = {column_key(name): cell for name, cell in prompt.source.items()}
        names = (column_key(self.roles.get("response", "response")), REFERENCE)
        cell = next((cells[name] for name in names if not is_blank(cells.get(name))), None)
        if holds_messages(cell):
            try:
                cell = conversation(cell, "the response")[-1]["content"]
            except BadRowError:
                return None
        return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
