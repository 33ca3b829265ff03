"""The checks that compare a generated row with others: near-duplicates, suites' items, and the number wanted."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext
from ...data.index import asked_in, text_key
from ...data.manager import DatasetManager
from ...schema.generation import DropCause, GeneratedRow, GenerationJob
from ...store.store import Store


class Screened(NamedTuple):
    causes: dict[int, DropCause]
    """By row id."""
    kept: Counter[str]
    """By label if the job balances labels, and otherwise all under the empty one."""


class Screen:
    """Compares a job's rows with one another, and with the suites of every archetype: any may train on them."""

    def __init__(self, store: Store, library: DatasetManager, job: GenerationJob, task: OperationContext) -> None:
        # Here, so that the engine starts without numpy.
        from ...data.similarity import text_of

        self._job, self._task = job, task
        self._suite_texts: list[str] = []
        self._suite_keys: set[int] = set()
        self.warnings: list[str] = []
        for suite in (suite for name in store.archetypes.names() for suite in store.suites.of(name) if suite.dataset):
            try:
                table = library.open(str(suite.dataset), suite.map, task)
                for content in table.contents(table.positions()):
                    self._suite_texts.append(text_of(content))
                    self._suite_keys.add(text_key(asked_in(content)))
            except CancelledError:
                raise
            except GreenroomError as error:
                self.warnings.append(f"Rows were not compared with {suite.archetype}'s suite {suite.name}: {error}")

    def is_in_suite(self, asked: str) -> bool:
        return text_key(asked) in self._suite_keys

    def __call__(self, rows: Iterable[tuple[int, GeneratedRow]], quotas: Mapping[str, int] | None) -> Screened:
        """Find the rows to drop. Of two that are alike the earlier stays, and `quotas` limits those that are kept."""
        from ...data.similarity import near_duplicates, text_of

        own_prompts = self._job.start in ("prompts", "batch")
        ids, texts, replies, labels, causes = [], [], [], [], dict[int, DropCause]()
        seen: set[int] = set()
        for number, row in rows:
            key = prompt_key(row) if own_prompts else text_key(row.question)
            if self.is_in_suite(row.question) or self.is_in_suite(asked_in({"prompt": row.prompt})):
                causes[number] = "in_suite"
            elif key in seen:
                causes[number] = "near_duplicate"
            else:
                seen.add(key)
                ids.append(number)
                texts.append(text_of({"text": row.question}))
                # Two real prompts that are alike and get different replies show where the difference lies.
                replies.append(text_key(f"{row.reply}{row.tool_calls}") if own_prompts else 0)
                labels.append(row.reply if quotas and "" not in quotas else "")
        for one, other in near_duplicates(texts, self._task.check):
            # The same text has come this far only under another system message.
            if replies[one] == replies[other] and texts[one] != texts[other]:
                causes[ids[other]] = "near_duplicate"
        for one, other in near_duplicates(texts + self._suite_texts, self._task.check) if self._suite_texts else ():
            if one < len(texts) <= other:
                causes[ids[one]] = "in_suite"
        kept = Counter[str]()
        for number, label in zip(ids, labels, strict=True):
            if number not in causes and quotas and kept[label] >= quotas[label]:
                causes[number] = "surplus"
            kept[label] += number not in causes
        return Screened(causes, kept)


def prompt_key(row: GeneratedRow) -> int:
    """Hash a row's whole prompt, whatever its case and spacing."""
    return text_key(" ".join(str(message["content"]) for message in row.prompt))
