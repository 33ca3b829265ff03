"""Whether a version's exact matches are more than luck.

One that has learned only which answers there are, as from shuffled labels, beats a base that never gives any of them.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from ...schema.evaluation import ItemResult
from .statistics import gain_interval


def why_guesswork(suite: str, results: Iterable[ItemResult], confidence: float) -> str | None:
    scored = [(one.score, one.reply.strip(), (one.reference or "").strip()) for one in results if one.score is not None]
    answers = Counter(reference for _, _, reference in scored)
    if len(answers) < 2:
        return None
    by_luck = [answers[reply] / len(scored) for _, reply, _ in scored]
    score, luck = fmean(hit for hit, _, _ in scored), fmean(by_luck)
    beyond = [hit - chance for (hit, _, _), chance in zip(scored, by_luck, strict=True)]
    if not luck or luck < score / 2 or gain_interval(beyond, confidence)[0] > 0:
        return None
    return (
        f"On {suite} it is not shown to do better than guessing: it scored {score:.1%}, and its replies dealt out at "
        f"random would score {luck:.1%}. Check the labels that it was trained on."
    )
