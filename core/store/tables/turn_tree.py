"""The tree of a conversation's turns, without their text. Edits and regenerated replies are siblings."""

from collections import defaultdict
from typing import NamedTuple

from ...common.errors import NotFoundError
from ..database import Database


class TurnNode(NamedTuple):
    id: int
    parent: int | None
    round: int | None
    """Shared by replies that were given side by side."""
    followed: int
    """Higher for the sibling that was followed later. The conversation goes through the highest."""
    picked_at: float | None


class TurnTree:
    def __init__(self, database: Database, conversation: int) -> None:
        sql = f"SELECT {', '.join(TurnNode._fields)} FROM turns WHERE conversation = ? ORDER BY id"
        self._conversation = conversation
        self._nodes = {row["id"]: TurnNode(*row) for row in database.rows(sql, conversation)}
        self._children: dict[int | None, list[TurnNode]] = defaultdict(list)
        for node in self._nodes.values():
            self._children[node.parent].append(node)

    def node(self, turn: int) -> TurnNode:
        if turn not in self._nodes:
            raise NotFoundError(
                f"Conversation {self._conversation} has no turn {turn}. "
                f"`greenroom conversation show {self._conversation}` numbers its turns."
            )
        return self._nodes[turn]

    def line(self, after: int | None = None) -> list[TurnNode]:
        """Return the current branch, from the start or after a turn."""
        line: list[TurnNode] = []
        while self._children[after]:
            line.append(self.lead(after))
            after = line[-1].id
        return line

    def children(self, parent: int | None) -> list[TurnNode]:
        return self._children[parent]

    def lead(self, parent: int | None) -> TurnNode:
        return max(self._children[parent], key=lambda child: child.followed)

    def line_to(self, turn: int) -> list[TurnNode]:
        """Return the path from the start to this turn, inclusive."""
        line = [self.node(turn)]
        while (parent := line[-1].parent) is not None:
            line.append(self._nodes[parent])
        return line[::-1]

    def sides(self, node: TurnNode) -> list[TurnNode]:
        if node.round is None:
            return [node]
        return [sibling for sibling in self._children[node.parent] if sibling.round == node.round]

    def takes(self, node: TurnNode) -> list[int]:
        """Return the ids of a turn's alternatives. Side-by-side replies count once, as the one last followed."""
        rounds: dict[int, TurnNode] = {}
        for sibling in self._children[node.parent]:
            key = sibling.round or sibling.id
            if key not in rounds or sibling.followed > rounds[key].followed:
                rounds[key] = sibling
        return [take.id for take in rounds.values()]
