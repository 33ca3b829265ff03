"""A metric over steps, smoothed and downsampled to what a plot has room for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy
from numpy.typing import NDArray

from ...widgets.plot import Band, Series, Span

Numbers = NDArray[numpy.float64]
MOST_MARKS = 40


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Numbers
    values: Numbers
    color: str | int
    window: int = 1
    """The points in its moving average: an odd number."""
    breaks: Sequence[int] = ()
    """Steps at which the line and its average start afresh."""
    spread: Numbers | None = None
    """Drawn as a band to either side."""
    marked: bool = False
    """For a metric that is taken only now and then."""

    def pieces(self) -> Iterator[slice]:
        edges = [0, *numpy.searchsorted(self.steps, self.breaks).tolist(), len(self.steps)]
        return (slice(start, stop) for start, stop in pairwise(edges) if stop > start)

    def place_of(self, step: float) -> int | None:
        """Return the index of this step's point; for a marked curve, of the nearest one in the same piece."""
        piece = numpy.searchsorted(self.breaks, step, "right")
        after = int(numpy.searchsorted(self.steps, step))
        near = [
            place
            for place in (after - 1, after)
            if 0 <= place < len(self.steps)
            and (self.marked or self.steps[place] == step)
            and numpy.searchsorted(self.breaks, self.steps[place], "right") == piece
        ]
        return min(near, key=lambda place: abs(self.steps[place] - step), default=None)

    def average_at(self, place: int) -> float:
        piece, reach = next(piece for piece in self.pieces() if place < piece.stop), self.window // 2
        return float(self.values[max(piece.start, place - reach) : min(piece.stop, place + reach + 1)].mean())

    def strokes(self, across: Span, most: int) -> tuple[list[Series], list[Band]]:
        """Return the lines and bands between two steps, in about `most` points. The smoothed lines come last."""
        behind, lines, bands = [], [], []
        for piece in self.pieces():
            steps, raw = self.steps[piece], self.values[piece]
            if steps[0] > across[1] or steps[-1] < across[0]:
                continue
            # One point beyond each edge, so that the line runs out of the plot.
            first, last = numpy.searchsorted(steps, across[0], "right") - 1, numpy.searchsorted(steps, across[1]) + 1
            seen = slice(max(int(first), 0), int(last))
            average, steps, raw = moving_average(raw, self.window)[seen], steps[seen], raw[seen]
            starts = numpy.arange(0, len(steps), max(1, -(-len(steps) // most)))
            x, y = _means(steps, starts).tolist(), _means(average, starts)
            if self.spread is not None:
                spread = _means(moving_average(self.spread[piece], self.window)[seen], starts)
                bands.append(Band(x, (y - spread).tolist(), (y + spread).tolist(), self.color))
            elif len(starts) < len(steps):
                # So that thinning hides no spike.
                low, high = numpy.minimum.reduceat(raw, starts), numpy.maximum.reduceat(raw, starts)
                bands.append(Band(x, low.tolist(), high.tolist(), self.color))
            elif self.window > 1:
                behind.append(Series(x, raw.tolist(), self.color, faint=True))
            marked = len(x) == 1 or (self.marked and len(x) <= MOST_MARKS)
            lines.append(Series(x, y.tolist(), self.color, marked=marked, dashed=self.marked))
        return [*behind, *lines], bands


def moving_average(values: Numbers, window: int) -> Numbers:
    """Return a centred average. A trailing one would lie above a falling loss and flatter validation."""
    if window <= 1:
        return values
    reach, count = window // 2, len(values)

    def within(totals: Numbers) -> Numbers:
        padded: Numbers = numpy.concatenate([numpy.zeros(reach + 1), totals, numpy.full(reach, totals[-1])])
        return padded[-count:] - padded[:count]

    return within(numpy.cumsum(values)) / within(numpy.arange(1.0, count + 1))


def _means(values: Numbers, starts: NDArray[numpy.int_]) -> Numbers:
    means: Numbers = numpy.add.reduceat(values, starts) / numpy.diff(starts, append=len(values))
    return means
