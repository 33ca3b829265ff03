"""Makes preference pairs from scored rows. Only answers to the same prompt are paired."""

from collections import defaultdict

from ..schema.data import Content
from .dialects.messages import shared_opening
from .index import RowMeta
from .table import DatasetTable

FAILED = -1.0
"""A reward this low marks an attempt that broke down, which teaches nothing."""
LEAST_GAP = 0.4
FEW_PAIRS = 5


def _reward(row: RowMeta) -> float:
    return row.reward or 0.0


def make_pairs(table: DatasetTable, row_metas: list[RowMeta], most: int | None) -> tuple[list[Content], list[str]]:
    """Pair each prompt's top fifth with its bottom fifth, best with worst. Return the pairs and remarks."""
    answers = defaultdict(list)
    for row in row_metas:
        if _reward(row) > FAILED:
            answers[row.group_key, row.prompt_key].append(row)
    candidates = []
    for rows in answers.values():
        rows.sort(key=_reward, reverse=True)
        for rank in range(max(1, len(rows) // 5)):
            # Rounded, or 0.7 - 0.3 would fall just short.
            if (gap := round(_reward(rows[rank]) - _reward(rows[-1 - rank]), 9)) >= LEAST_GAP:
                candidates.append((gap, rows[rank].position, rows[-1 - rank].position))
    candidates.sort(key=lambda candidate: -candidate[0])
    pairs: list[Content] = []
    remarks = []
    for _, *positions in candidates:
        if pair := _pair(*table.contents(positions)):
            if len(pairs) == most:
                remarks.append(
                    f"Only the {most:,} widest of about {len(candidates):,} pairs were kept; raise max_pairs."
                )
                break
            pairs.append(pair)
    if failed := sum(_reward(row) <= FAILED for row in row_metas):
        remarks.append(f"Rows with a reward of {FAILED:g} or less were not paired: {failed:,}.")
    remarks.append(f"Pairs made: {len(pairs):,}, from {len(row_metas):,} rows that answer {len(answers):,} prompts.")
    if 0 < len(pairs) < FEW_PAIRS:
        remarks.append(f"Fewer than {FEW_PAIRS} pairs teach little. Collect more answers to each prompt.")
    return pairs, remarks


def _pair(better: Content, worse: Content) -> Content | None:
    chosen, rejected = better["messages"], worse["messages"]
    shared = shared_opening(chosen, rejected)
    if not shared or chosen == rejected or better.get("tools") != worse.get("tools"):
        return None
    tools = {"tools": better["tools"]} if "tools" in better else {}
    return {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:], **tools}
