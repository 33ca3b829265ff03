"""Predicts each row's label from all the others, with a linear classifier on a base's hidden states and on trigrams.

Ridge regression gives every leave-one-out prediction in closed form, so the rows are read once and nothing is trained.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...data.rendering import Renderer
from ...data.similarity import Trigrams
from ...inference.lora import LoRAManager
from ...models.bases import Base
from ...models.loaded import LoadedModel
from ...models.pool import ModelPool
from ...models.sharing import share_weights

_MOST_TOKENS = 256
_TOKENS_AT_ONCE = 1024
_TRIGRAM_COLUMNS = 4096
_PENALTIES = (0.3, 1.0, 3.0)
_MARGIN = 0.45
"""Another label must lead by this share of the score that it usually gets on its own rows."""
Embed = Callable[[Sequence[str], Callable[[int], None]], torch.Tensor]


class Doubt(NamedTuple):
    place: int
    suggestion: int
    margin: float


@contextlib.contextmanager
def embedding(pool: ModelPool, base: Base, loaded: LoadedModel, renderer: Renderer) -> Iterator[Embed]:
    """Yield a function from texts to [texts, width] vectors. It calls its second argument with each batch's size."""
    weights, shape = loaded.weights, base.folder.shape
    model = share_weights(weights.model, for_serving=True)
    LoRAManager(weights.device, model).select_one(None)
    size = _TOKENS_AT_ONCE * (shape.layers * shape.hidden + 4 * shape.intermediate) * weights.dtype.itemsize
    with pool.reserve(loaded, "cache", "An audit of data", size):
        yield partial(_embed, model.get_decoder(), weights.device, renderer, min(_MOST_TOKENS, base.context))


@torch.inference_mode()
def _embed(
    decoder: Any, device: torch.device, renderer: Renderer, most: int, texts: Sequence[str], done: Callable[[int], None]
) -> torch.Tensor:
    # The first token's state is far larger than any other's and says nothing, so a line break takes that place.
    start = renderer.opening("\n")
    rows = [(start + (renderer.encode_text(text) or start))[:most] for text in texts]
    waiting, found = sorted(range(len(rows)), key=lambda place: -len(rows[place])), dict[int, torch.Tensor]()
    while waiting:
        longest = len(rows[waiting[0]])
        batch, waiting = waiting[: _TOKENS_AT_ONCE // longest], waiting[_TOKENS_AT_ONCE // longest :]
        # Padded on the right, where a causal model's earlier tokens cannot see it.
        ids = torch.tensor([rows[place] + [0] * (longest - len(rows[place])) for place in batch], device=device)
        layers = decoder(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
        states = torch.cat([layers[len(layers) * part // 4].to(device) for part in (1, 3)], dim=-1).float().cpu()
        found |= {place: states[row, len(start) : len(rows[place])].mean(dim=0) for row, place in enumerate(batch)}
        done(len(batch))
    return torch.stack([found[place] for place in range(len(rows))]).nan_to_num(0, 0, 0)


def _kernel(texts: Sequence[str], vectors: torch.Tensor) -> torch.Tensor:
    trigrams = Trigrams.of(texts)
    rarity = torch.log((len(texts) + 1) / torch.from_numpy(trigrams.frequencies())).float()
    places = torch.from_numpy(trigrams.rows).long(), torch.from_numpy(trigrams.grams.astype("int64") % _TRIGRAM_COLUMNS)
    counted = torch.zeros(len(texts), _TRIGRAM_COLUMNS, dtype=torch.float32).index_put_(places, rarity, accumulate=True)
    standard = (vectors - vectors.mean(dim=0)) / (vectors.std(dim=0) + 1e-6)
    features = torch.cat([torch.nn.functional.normalize(part) for part in (counted, standard)], dim=1)
    return features @ features.T


@torch.inference_mode()
def doubts(texts: Sequence[str], vectors: torch.Tensor, labels: Sequence[int]) -> list[Doubt]:
    """Return the rows to which the other rows would clearly give another label."""
    kernel, given = _kernel(texts, vectors), torch.tensor(labels)
    wanted = torch.nn.functional.one_hot(given).float()

    def leave_one_out(penalty: float) -> torch.Tensor:
        ridge = kernel.clone()
        ridge.diagonal().add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(ridge))
        return wanted - inverse @ wanted / inverse.diagonal()[:, None]

    scores = min(map(leave_one_out, _PENALTIES), key=lambda found: float((found - wanted).square().sum()))
    usual = ((scores * wanted).sum(dim=0) / wanted.sum(dim=0).clamp(min=1)).clamp(min=0.2)
    best, suggested = scores.max(dim=1)
    margins = (best - scores.gather(1, given[:, None])[:, 0]) / usual[suggested]
    # A label's only row has no other to be told by.
    doubted = (margins > _MARGIN) & (wanted.sum(dim=0)[given] > 1)
    return [Doubt(place, int(suggested[place]), float(margins[place])) for place in doubted.nonzero()[:, 0].tolist()]
