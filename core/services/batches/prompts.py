"""Reads any kind of dataset as prompts, for batches and trace sets."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.operation import OperationContext
from ...common.text import column_key
from ...data.conversion import as_prompt
from ...data.dialects.mapping import is_trajectory
from ...data.dialects.messages import conversation, holds_messages
from ...data.dialects.values import BadRowError, is_blank, text
from ...data.index import is_text
from ...data.manager import DatasetManager
from ...schema.data import Content, RowsQuery
from ...store.tables.batches import ROWS_AT_ONCE, BatchPrompt

SKIPS_KEPT = 100
REFERENCE = "reference"
"""The key for a reply that the file gives and no column of its own holds."""


class PromptFile:
    def __init__(
        self, library: DatasetManager, dataset: str, columns: Mapping[str, str], task: OperationContext
    ) -> None:
        self.table = library.open(dataset, columns, task)
        self.roles, self._system = self.table.roles, None
        # Read as prompts alone, a row needs no reply and keeps its other columns. But edits would be lost.
        plain = self.table.kind in ("chat", "scored") and not is_trajectory(self.roles)
        if plain and not self.table.dataset.original:
            self.table, self._system = library.as_prompts(self.table, task), self.roles.get("system")

    def summary(self) -> dict[str, Any]:
        report, name = self.table.report(), self.table.dataset.name
        return {"dataset_name": name, "skipped": report.skipped[:SKIPS_KEPT], "skipped_rows": report.skipped_rows}

    def prompts(self, task: OperationContext) -> Iterator[BatchPrompt]:
        for offset in range(0, self.table.usable, ROWS_AT_ONCE):
            task.check()
            task.report("Reading the prompts", offset, self.table.usable)
            rows = self.table.page(RowsQuery(offset=offset, limit=ROWS_AT_ONCE, state="usable")).rows
            for row, content in zip(rows, self.table.contents([row.index for row in rows]), strict=True):
                prompt = self._prompt(row.row, content)
                prompt.held_out = row.held_out
                yield prompt

    def _prompt(self, row: int, content: Content) -> BatchPrompt:
        if is_text(content):
            return BatchPrompt(row=row, messages=[{"role": "user", "content": content["text"]}])
        if self.table.kind == "prompts":
            source = dict(content)
        else:
            source = as_prompt(content)
            source[REFERENCE] = source.pop("response")
        # Weights are for training, and a remote backend would refuse them.
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in source.pop("prompt")]
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            source.setdefault(REFERENCE, messages.pop()["content"])
        for name in [name for name in source if self._system and column_key(name) == column_key(self._system)]:
            system = source.pop(name)
            # A conversation's own system message wins, and a cell that is empty or not text gives none.
            with contextlib.suppress(BadRowError):
                if messages[0]["role"] != "system":
                    messages.insert(0, {"role": "system", "content": text(system, "the system prompt")})
        tools = source.pop("tools", None)
        return BatchPrompt(row=row, messages=messages, tools=tools, source=source)

    def reference(self, prompt: BatchPrompt) -> str | None:
        """Return the response that rewards compare with, if the row has one."""
        cells = {column_key(name): cell for name, cell in prompt.source.items()}
        names = (column_key(self.roles.get("response", "response")), REFERENCE)
        cell = next((cells[name] for name in names if not is_blank(cells.get(name))), None)
        if holds_messages(cell):
            try:
                cell = conversation(cell, "the response")[-1]["content"]
            except BadRowError:
                return None
        return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
