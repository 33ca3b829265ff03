"""Each operation in plain torch. The torch runner uses these, and the Triton kernels are tested against them.

None of them reads a value back from the device.
"""

import numpy as np
import torch
from bitsandbytes import matmul_4bit
from bitsandbytes.functional import dequantize_4bit
from torch.nn import functional

from .weight import LinearWeight

_SINK_WIDTH = 8
"""One column would do, but the fast attention kernels want sizes in eights."""


def dense(weight: LinearWeight, dtype: torch.dtype) -> torch.Tensor:
    """Return a weight as [out, in] floats, which is a new tensor if it is quantized."""
    if weight.quant_state:
        values: torch.Tensor = dequantize_4bit(weight.data, weight.quant_state)
        return values.to(dtype)
    if weight.row_scales is None:
        return weight.data
    return torch.mul(
        weight.data, weight.row_scales[:, None] / 127, out=weight.data.new_empty(weight.shape, dtype=dtype)
    )


def linear(inputs: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """Multiply [tokens, in] by a weight of any precision, giving [tokens, out]."""
    if weight.quant_state:
        output: torch.Tensor = matmul_4bit(inputs, weight.data, weight.quant_state, bias=weight.bias)
        return output
    # bitsandbytes' own 8-bit product reads the device to find outliers, and rounds the inputs too.
    return functional.linear(inputs, dense(weight, inputs.dtype), weight.bias)


def add_lora(inputs: torch.Tensor, down: torch.Tensor, up: torch.Tensor, output: torch.Tensor) -> None:
    """Add `inputs @ down @ up` to `output` in place. `down` is [in, rank] and `up` is [rank, out]."""
    output.addmm_(inputs @ down, up)


def _rms_norm(hidden: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    return functional.rms_norm(hidden.float(), gain.shape, gain.float(), epsilon)


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, gain: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add `update` to the float32 `residual` in place, and return its RMS norm in the gain's precision."""
    if update is not None:
        residual += update
    return _rms_norm(residual, gain, epsilon).to(gain.dtype)


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """Multiply the SiLU of each row's first half by its second half."""
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def rope(
    heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, gain: torch.Tensor | None, epsilon: float
) -> torch.Tensor:
    """Rotate [tokens, heads, size] by [tokens, size / 2] angles, after an RMS norm of each head if there is a gain."""
    first, second = (heads.float() if gain is None else _rms_norm(heads, gain, epsilon)).chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def with_sinks(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sinks: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Put a key before the others whose score is each head's sink, and whose value is zero.

    All are [..., tokens, heads, size]. The heads are widened for it, so cut the output back to the values' size.
    """
    extra = functional.pad((sinks / scale).to(query.dtype)[:, None], (0, _SINK_WIDTH - 1))
    keys, values = (functional.pad(each, (0, _SINK_WIDTH, 0, 0, 1, 0)) for each in (keys, values))
    keys[..., 0, :, -_SINK_WIDTH] = 1
    return torch.cat([query, extra.expand(*query.shape[:-1], -1)], dim=-1), keys, values


def attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend with [sequences, tokens, heads, size] queries, over [sequences, length, key heads, size] keys.

    `visible` is [sequences, tokens, length]. The result is laid out as the query is.
    """
    if sinks is not None:
        widened = with_sinks(query, keys, values, sinks, scale)
        return attention(*widened, functional.pad(visible, (1, 0), value=True), scale)[..., : values.shape[-1]]
    tokens, key_heads = query.shape[1], keys.shape[2]
    # Query heads that share a key head are attended as extra tokens, so the keys need not be repeated.
    grouped = query.unflatten(2, (key_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    mask = visible[:, None] if tokens == 1 else visible[:, None].repeat(1, 1, grouped.shape[2] // tokens, 1)
    output = functional.scaled_dot_product_attention(
        grouped, keys.transpose(1, 2), values.transpose(1, 2), attn_mask=mask, scale=scale
    )
    return torch.unflatten(output, 2, (-1, tokens)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def causal_conv(inputs: torch.Tensor, history: torch.Tensor, taps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convolve each channel of [sequences, tokens, channels] by its [channels, length] taps, and apply SiLU.

    `history` is the float32 inputs of the length - 1 tokens before. Also returns the next call's.
    """
    whole, tokens = torch.cat([history, inputs.float()], dim=1), inputs.shape[1]
    output = whole[:, :tokens] * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        output = output.addcmul(whole[:, tap : tap + tokens], taps[:, tap].float())
    return functional.silu(output).to(inputs.dtype), whole[:, tokens:]


def delta_step(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    memory: torch.Tensor,
) -> torch.Tensor:
    """Take one token of the gated delta rule, updating the float32 [rows, heads, key size, size] memory in place.

    The query and key are [rows, key heads, key size], and the value and the result [rows, heads, size]. `decay` is a
    logarithm, and like `beta` it is [rows, heads].
    """
    both, cells = torch.stack([query, key]).float(), memory.flatten(0, 1)
    both = both * (both.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    asked, keys = both.repeat_interleave(value.shape[1] // key.shape[1], dim=2).flatten(1, 2)[:, :, None]
    cells.mul_(decay.exp().reshape(-1, 1, 1))
    cells.baddbmm_(keys.mT, (value.reshape(len(cells), 1, -1) - keys @ cells) * beta.reshape(-1, 1, 1))
    return torch.bmm(asked, cells).mul_(key.shape[-1] ** -0.5).view(value.shape).to(value.dtype)


def greedy(logits: torch.Tensor) -> torch.Tensor:
    """Take each row's likeliest token. The result is laid out as `sample`'s is."""
    if not logits.is_cpu:
        best, tokens = logits.max(dim=-1)
        return torch.stack([tokens.float(), best.float() * 0], dim=1)
    # NumPy's search is vectorised, and torch's is not. Both take the first of equals, and a NaN over any number.
    rows, result = logits.float().numpy(), np.empty((len(logits), 2), np.float32)
    result[:, 0] = places = rows.argmax(axis=-1)
    result[:, 1] = np.where(np.isfinite(rows[np.arange(len(rows)), places]), 0, np.nan)
    return torch.from_numpy(result)


def _keep_nucleus(weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Zero all but the likeliest tokens that reach `top_p` of each row's sum. Equals stay or go together."""
    # Values alone sort many times faster in NumPy.
    ranked = torch.from_numpy(-np.sort(-weights.numpy())) if weights.is_cpu else weights.sort(descending=True).values
    mass = ranked.cumsum(dim=-1, dtype=torch.float64)
    last = torch.searchsorted(mass, mass[:, -1:] * top_p).clamp_(max=mass.shape[1] - 1)
    return weights.masked_fill((weights < ranked.gather(1, last)) & (top_p < 1), 0)


def sample(
    logits: torch.Tensor, settings: torch.Tensor, *, any_greedy: bool = True, top_k: bool = True, top_p: bool = True
) -> torch.Tensor:
    """Draw a token from each row of [rows, vocabulary] logits.

    `settings` is float64 [rows, 4]: the temperature (0 is greedy), top-p, a uniform number in [0, 1), and the least
    logit that may be drawn, which is how top-k and min-p are given. Turn off the options that no row uses.

    Returns float32 [rows, 2]: the token, and its log-probability at the temperature, which is 0 for a greedy row.
    A row that is not numbers gets a token within the vocabulary, and NaN.
    """
    logits, temperature = logits.float(), settings[:, :1].float()
    is_greedy = temperature == 0 if any_greedy else None
    divisor = temperature if is_greedy is None else temperature.masked_fill(is_greedy, 1)
    kept = probabilities = (logits / divisor).softmax(dim=-1)
    if top_k:
        kept = kept.masked_fill(logits < settings[:, 3:].float(), 0)
    if top_p:
        kept = _keep_nucleus(kept, settings[:, 1:2])
    mass = kept.cumsum(dim=-1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, mass[:, -1:] * settings[:, 2:3], right=True).clamp_(max=mass.shape[1] - 1)
    # In float64, so that a row's last bit does not depend on which vector lane it falls in.
    drawn = torch.cat([tokens, probabilities.gather(1, tokens).double().log_()], dim=1).float()
    return drawn if is_greedy is None else torch.where(is_greedy, greedy(logits), drawn)
