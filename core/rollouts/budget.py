"""What a run will ask of other models, held against its limits."""

from collections.abc import Sequence

from ..schema.budget import Budget
from ..schema.recipe import Recipe
from ..schema.training import Finding
from ..store.store import Store
from .consulting import Demand


def project(
    store: Store, recipe: Recipe, steps: int, episodes: int, demands: Sequence[Demand]
) -> tuple[Budget, list[Finding]]:
    """`demands` are for the whole run."""
    return Budget(steps=steps, episodes=episodes), []
