"""Sampling with a temperature and top-p for each row, in one launch and without a sort."""

import torch
import triton
import triton.language as tl

_CHUNK = 8192


@triton.jit
def _weights(
    row: tl.tensor, start: int, top: float, temperature: float, least: float, above: float,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Give a chunk's unnormalized probabilities, and 0 for logits under `least` or not over `above`."""
    tokens = start + tl.arange(0, CHUNK)
    logits = tl.load(row + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    return tl.where((logits >= least) & (logits > above), tl.exp((logits - top) / temperature), 0.0)


@triton.jit
def _mass(
    row: tl.tensor, top: float, temperature: float, least: float, above: float,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VOCABULARY, CHUNK):
        total += _weights(row, start, top, temperature, least, above, VOCABULARY, CHUNK)
    return tl.sum(total)


@triton.jit
def _draw(
    row: tl.tensor, target: float, top: float, temperature: float, least: float, above: float,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Find the token at which the running sum passes `target`. Rounding never picks one of no weight."""
    chosen, within = 0, target
    for start in range(0, VOCABULARY, CHUNK):
        here = tl.sum(_weights(row, start, top, temperature, least, above, VOCABULARY, CHUNK))
        reached = (target >= 0) & (here > 0)
        chosen, within, target = tl.where(reached, start, chosen), tl.where(reached, target, within), target - here
    weights = _weights(row, chosen, top, temperature, least, above, VOCABULARY, CHUNK)
    index = tl.arange(0, CHUNK)
    passed = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > within), index, CHUNK))
    return chosen + tl.minimum(passed, tl.max(tl.where(weights > 0, index, 0)))


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    output: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    row, own, index = logits + number.to(tl.int64) * stride, settings + number * 4, tl.arange(0, CHUNK)
    temperature, top_p = tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.float32)
    uniform, least = tl.load(own + 2).to(tl.float32), tl.load(own + 3).to(tl.float32)
    lowest = tl.full((), float("-inf"), tl.float32)

    tops, places = tl.full((CHUNK,), float("-inf"), tl.float32), index
    for start in range(0, VOCABULARY, CHUNK):
        chunk = tl.load(row + start + index, start + index < VOCABULARY, float("-inf")).to(tl.float32)
        # A maximum would pass over a NaN.
        chunk = tl.where(chunk == chunk, chunk, float("inf"))
        places, tops = tl.where(chunk > tops, start + index, places), tl.maximum(tops, chunk)
    top = tl.max(tops)
    token, is_sound = tl.min(tl.where(tops == top, places, VOCABULARY - 1)), tl.abs(top) < float("inf")
    logprob = tl.where(is_sound, 0.0, float("nan"))

    if is_sound & (temperature > 0):
        whole = _mass(row, top, temperature, lowest, lowest, VOCABULARY, CHUNK)
        mass = whole
        if least > lowest:
            mass = _mass(row, top, temperature, least, lowest, VOCABULARY, CHUNK)
        # Top-p by rejection: a token is outside the nucleus if likelier ones reach p, so draw again among those.
        nucleus, logit, attempt = top_p * mass, lowest, tl.zeros((), tl.int32)
        seed = (tl.load(own + 2) * 2147483647).to(tl.int32)
        while (attempt == 0) | ((mass >= nucleus) & (mass > 0)):
            token = _draw(row, uniform * mass, top, temperature, least, logit, VOCABULARY, CHUNK)
            logit, mass = tl.load(row + token).to(tl.float32), mass * 0
            if top_p < 1:
                mass = _mass(row, top, temperature, least, logit, VOCABULARY, CHUNK)
            attempt += 1
            uniform = tl.rand(seed, attempt)
        logprob = (logit - top) / temperature - tl.log(whole)
    tl.store(output + 2 * number, token.to(tl.float32))
    tl.store(output + 2 * number + 1, logprob)


def sample(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """Draw a token from each row. Arguments, result and distribution are those of `reference.sample`."""
    rows, vocabulary = logits.shape
    output, chunk = logits.new_empty(rows, 2, dtype=torch.float32), min(_CHUNK, triton.next_power_of_2(vocabulary))
    _sample[(rows,)](logits, settings, output, logits.stride(0), vocabulary, chunk, num_warps=16)
    return output
