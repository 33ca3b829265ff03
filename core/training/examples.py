"""Rows as the token sequences that a trainer is given."""

from dataclasses import dataclass, field

from ..data.library import Row
from ..data.rendering import IGNORED, Example, Renderer, with_system_prompt
from ..schema.data import SkippedRow
from ..schema.errors import InvalidInputError
from ..schema.task import Task


@dataclass
class Tokenized:
    examples: list[Example] = field(default_factory=list)
    rows: int = 0
    cut_rows: int = 0
    skipped: list[SkippedRow] = field(default_factory=list)


def tokenize(rows: list[Row], renderer: Renderer, system_prompt: str, max_length: int, task: Task) -> Tokenized:
    """A row left with nothing to learn is skipped: it would make a loss of 0 or NaN."""
    result = Tokenized()
    for row in rows:
        task.check()
        try:
            whole = renderer.examples(with_system_prompt(row.messages, system_prompt))
        except InvalidInputError as error:
            result.skipped.append(SkippedRow(row=row.number, reason=str(error)))
            continue
        cut = (Example(example.input_ids[:max_length], example.labels[:max_length]) for example in whole)
        if kept := [example for example in cut if any(label != IGNORED for label in example.labels)]:
            result.examples += kept
            result.rows += 1
            result.cut_rows += kept != whole
        else:
            reason = f"its prompt alone fills max_length, {max_length:,} tokens"
            result.skipped.append(SkippedRow(row=row.number, reason=reason))
    return result


def system_prompt_of(rows: list[Row], default: str) -> str:
    """The one that chat should send to the finished version: the data's own, if every row has the same."""
    firsts = (row.messages[0] for row in rows)
    prompts: set[str] = {first["content"] if first["role"] == "system" else default for first in firsts}
    return prompts.pop() if len(prompts) == 1 else default
