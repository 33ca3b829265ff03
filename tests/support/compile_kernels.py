"""Compile, for one card and with no GPU, every kernel that the CUDA runner launches for real models' sizes.

    python -m tests.support.compile_kernels CAPABILITY

Prints each kernel's most shared memory in bytes, as JSON. It is a program, as Triton cannot compile once it interprets.
"""

import json
import sys

import torch
from bitsandbytes.functional import QuantState, get_4bit_type

from tests.support.triton import triton

# isort: split
from greenroom.core.kernels.experts import ExpertWeights
from greenroom.core.kernels.triton import attention, delta_net, elementwise, experts, lora, matmul, sampling
from greenroom.core.kernels.triton.elementwise import Projected
from greenroom.core.kernels.triton.tiles import Tiles
from greenroom.core.kernels.weight import LinearWeight

MODELS = {
    # Hidden size, MLP size, heads, key heads, head size, vocabulary, precision.
    "Qwen3-4B": (2560, 9728, 32, 8, 128, 151936, torch.bfloat16),
    "Qwen2.5-0.5B": (896, 4864, 14, 2, 64, 151936, torch.float16),
}


class Card:
    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32)


def launch_all(hidden, wide, heads, key_heads, size, vocabulary, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(*shape, dtype=dtype)

    def projected(width):
        return Projected(empty(2, 4, width, dtype=torch.float32), empty(4, width))

    ints, heights = empty(4, 5, dtype=torch.int64), [heads * size, key_heads * size, key_heads * size]
    angles, gain = empty(4, size // 2, dtype=torch.float32), empty(size)
    elementwise.add_rms_norm(empty(4, hidden, dtype=torch.float32), projected(hidden), empty(hidden), 1e-6)
    elementwise.swiglu(projected(2 * wide))
    gains = (gain, gain) if size == 128 else None
    query = elementwise.rope_and_cache(projected(sum(heights)), (angles, angles), gains, 1e-6, key_heads, ints, ints, 0)
    for tiles in (Tiles(ints, 1), Tiles(ints, attention.prefill_tile_tokens(heads // key_heads, size))):
        attention.paged_attention(query, tiles, ints, key_heads, 0, 0.1, query)
        lora.lora(empty(4, hidden), tiles, empty(2, 8, 3, dtype=torch.int64), 0, heights, 256, empty(4, sum(heights)))
    scales = empty(hidden * wide // 64, dtype=torch.float32)
    state = QuantState(scales, (hidden, wide), get_4bit_type("nf4", device="cpu"), 64, "nf4", dtype)
    four_bit = LinearWeight(empty(hidden * wide // 2, 1, dtype=torch.uint8), empty(hidden), quant_state=state)
    eight_bit = LinearWeight(empty(hidden, wide, dtype=torch.int8), row_scales=scales)
    for rows, weight in ((1, four_bit), (matmul.MAX_ROWS, four_bit), (matmul.MAX_ROWS, eight_bit)):
        matmul.quantized_matmul(empty(rows, wide), weight)
    if dtype == torch.bfloat16:
        sampling.sample(empty(4, vocabulary), empty(4, 4, dtype=torch.float64))


def launch_for_families():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(*shape, dtype=dtype)

    ints = empty(4, 5, dtype=torch.int64)
    # Gemma 4's two kinds of layer, and gpt-oss's.
    for heads, key_heads, size, window in ((8, 1, 512, None), (8, 1, 256, 512), (64, 8, 64, 128)):
        query, keys, sinks = empty(4, heads, size), empty(4, key_heads, size), empty(heads) if size == 64 else None
        attention.write_to_cache(keys, keys, ints, ints, 0)
        for tiles in (Tiles(ints, 1), Tiles(ints, attention.prefill_tile_tokens(heads // key_heads, size))):
            attention.paged_attention(query, tiles, ints, key_heads, 0, 0.1, query, window, sinks)
    four_bit = ExpertWeights(empty(2, 1024, 1024, dtype=torch.uint8), empty(2, 1024, 32, dtype=torch.float32))
    for rows, weights in ((4, four_bit), (99, four_bit), (99, ExpertWeights(empty(2, 2048, 1024).mT))):
        experts.grouped_linear(empty(rows, 2048), weights, ints)
    inputs = empty(4, 8192), empty(4, 32, dtype=torch.float32), empty(4, 32)
    delta_net.delta_step(*inputs, empty(8192, 4), 128, delta_net.States(ints, 0, ints), empty(4, 32, 128))


def main(capability):
    shared, launch = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        size = launch(function, *args, grid=grid, warmup=True, **options).metadata.shared
        shared[function.__name__] = max(size, shared.get(function.__name__, 0))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(Card(capability))
    for sizes in MODELS.values():
        launch_all(*sizes)
    launch_for_families()
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
