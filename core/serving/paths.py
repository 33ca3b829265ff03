"""The choice of how a base decodes: the fastest way that passes its proof, and the reason for each that did not."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..models import family, runtime
from ..models.loading import Weights
from ..models.sharing import borrow
from . import attention
from .graphs import Replayer
from .lanes import Lane, PlainLane
from .lean import LeanForward
from .prefixes import PrefixCache
from .proof import Proof, why_not_by_design, why_not_by_layers
from .rows import RowLane, through_transformers
from .stack import AdapterStack

log = logging.getLogger(__name__)
_TURNED_OFF = "the tuned_path setting is off"


class Path(NamedTuple):
    name: str
    why_not: str | None
    """What is known against it before any trial."""
    make: Callable[[PrefixCache | None], Lane]


class Paths:
    def __init__(self, weights: Weights, token_bytes: int, why_no_graphs: str | None) -> None:
        self._weights, self._token_bytes = weights, token_bytes
        eight_bit = getattr(weights.model, "is_loaded_in_8bit", False)
        self._why_no_graphs = "8-bit layers wait for the card in mid-step" if eight_bit else why_no_graphs
        self._proof: Proof | None = None

    def plain(self) -> Lane:
        weights = self._weights
        chunk = None if why_not_by_design(weights.model) else RowLane.chunk_beside_replies
        return PlainLane(borrow(weights.model, for_serving=True), weights.device, self._token_bytes, chunk)

    def _kernels(self, prefixes: PrefixCache | None) -> Lane:
        with runtime.importing():
            from ..models.kernels.program import Program
            from .paged import PagedLane
        return PagedLane(Program(self._weights.model, self._weights.dtype), self._token_bytes, prefixes)

    def _lean(self, prefixes: PrefixCache | None) -> Lane:
        tree, device = borrow(self._weights.model, for_serving=True), self._weights.device
        stack, replayer = AdapterStack(tree, device), None if self._why_no_graphs else Replayer(device, self._no_graphs)
        return RowLane(LeanForward(tree, stack), stack, device, self._token_bytes, prefixes, replayer)

    def _no_graphs(self, reason: str) -> None:
        self._weights.notes.append(f"CUDA graphs are off, as {reason}.")

    def _transformers(self, prefixes: PrefixCache | None) -> Lane:
        tree, device = borrow(self._weights.model, for_serving=True), self._weights.device
        tree.config._attn_implementation = attention.NAME
        return RowLane(through_transformers(tree), AdapterStack(tree, device), device, self._token_bytes, prefixes)

    def candidates(self) -> Iterator[Path]:
        """Fastest first."""
        weights = self._weights
        spread = "it is spread over several devices" if weights.is_spread else None
        untuned = None if weights.tuned else _TURNED_OFF
        if weights.device.type == "cpu":
            yield Path("the processor's kernels", untuned or weights.why_no_kernels, self._kernels)
        yield Path("the lean step", untuned or spread or family.why_not_known(weights.model), self._lean)
        yield Path("transformers' layers", why_not_by_design(weights.model), self._transformers)

    def prove(self, path: Path) -> str | None:
        """Why it cannot be used, if so."""
        self._proof = self._proof or Proof(self._weights)
        try:
            lane = path.make(None)
            reason = self._proof.why_not(lane)
        except Exception as error:
            if runtime.is_out_of_memory(error) or runtime.poisons_cuda(error):
                raise
            log.info("The trial of %s failed", path.name, exc_info=True)
            return f"its trial failed ({str(error).strip().partition(chr(10))[0]})"
        windows = list(lane.cache.windows.values()) if isinstance(lane, RowLane) else None
        return reason if windows is None else why_not_by_layers(self._weights.model, windows) or reason

    def choose(self) -> Path | None:
        """None if only the plain lane will do. The base's notes say what was chosen, and why."""
        notes, refused = self._weights.notes, dict[str, list[str]]()
        for path in self.candidates():
            if not (reason := path.why_not or self.prove(path)):
                notes += [f"It does not use {' or '.join(names)}, as {why}." for why, names in refused.items()]
                if path.make == self._lean and self._weights.device.type == "cuda":
                    self._no_graphs(self._why_no_graphs) if self._why_no_graphs else notes.append("CUDA graphs are on.")
                notes.append(f"Requests decode in one batch on {path.name}, which matched the plain forward pass.")
                return path
            refused.setdefault(reason, []).append(path.name)
        notes.append(f"Requests decode one by one, as {reason}.")
        return None
