"""Each Triton kernel against its torch reference."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
from bitsandbytes.functional import get_4bit_type, int8_vectorwise_quant, quantize_4bit

from tests.support.triton import DEVICE, DTYPES, assert_close, on_any_device

# isort: split
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from greenroom.core.inference import mixers
from greenroom.core.kernels import BLOCK_SIZE, reference
from greenroom.core.kernels.experts import ExpertWeights, grouped_linear
from greenroom.core.kernels.triton import attention, delta_net, elementwise, experts, lora, matmul, sampling
from greenroom.core.kernels.triton.elementwise import Projected
from greenroom.core.kernels.triton.tiles import Tile, Tiles
from greenroom.core.kernels.weight import LinearWeight

pytestmark = on_any_device
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
PADDING = Tile(0, 0, 0, 0, 0)
LAYERS = 3


@pytest.fixture
def rand():
    numbers = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(*shape, generator=numbers).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


def projected(rand, splits, tokens, width, dtype):
    """A projection's output in parts, and what they add up to."""
    parts = Projected(rand(splits, tokens, width), rand(tokens, width, dtype=dtype))
    return parts, parts.sums.sum(0) + parts.lora


@each_dtype
@pytest.mark.parametrize(("width", "splits"), [(48, 0), (320, 1), (1100, 3)])
def test_add_rms_norm(rand, dtype, width, splits):
    residual, gain = rand(5, width), rand(width, dtype=dtype)
    update, whole = projected(rand, splits, 5, width, dtype) if splits else (None, None)
    expected = reference.add_rms_norm(added := residual.clone(), whole, gain, 1e-5)
    assert_close(elementwise.add_rms_norm(residual, update, gain, 1e-5), expected, dtype)
    assert_close(residual, added, torch.float32)


@each_dtype
@pytest.mark.parametrize(("width", "splits"), [(37, 1), (1100, 2)])
def test_swiglu(rand, dtype, width, splits):
    gate_up, whole = projected(rand, splits, 3, 2 * width, dtype)
    assert_close(elementwise.swiglu(gate_up), reference.swiglu(whole), dtype)


@each_dtype
@pytest.mark.parametrize(("heads", "key_heads", "size", "normed"), [(4, 2, 16, False), (15, 3, 48, True)])
def test_rope_and_cache_writes_each_token_to_its_own_place_and_padding_nowhere(
    rand, dtype, heads, key_heads, size, normed
):
    cache = torch.zeros(3, LAYERS, 2, BLOCK_SIZE, key_heads, size, dtype=dtype, device=DEVICE)
    positions, blocks = [15, 16, 4099, 0], [2, 0, 1]
    qkv, whole = projected(rand, 2, 4, (heads + 2 * key_heads) * size, dtype)
    angles = rand(4, size // 2)
    rotation, gains = (angles.cos(), angles.sin()), (rand(size, dtype=dtype), rand(size, dtype=dtype))
    addresses = ints([*(cache[block].data_ptr() for block in blocks), 0])
    found = elementwise.rope_and_cache(
        qkv, rotation, gains if normed else None, 1e-6, key_heads, ints(positions), addresses, 1
    )
    query, key, value = whole.view(4, -1, size).split([heads, key_heads, key_heads], dim=1)
    query, key = (
        reference.rope(x, *rotation, gain if normed else None, 1e-6)
        for x, gain in zip((query, key), gains, strict=True)
    )
    expected = torch.zeros_like(cache)
    for row, block in enumerate(blocks):
        expected[block, 1, :, positions[row] % BLOCK_SIZE] = torch.stack([key[row], value[row]]).to(dtype)
    assert_close(found, query, dtype)
    assert_close(cache, expected, dtype)
    assert torch.equal(cache == 0, expected == 0)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window"), [(4, 2, 16, None), (7, 1, 48, None), (2, 2, 160, None), (4, 2, 16, 21)]
)
@pytest.mark.parametrize(
    "spans", [[(0, 1), (16, 1), (200, 1), (63, 1)], [(0, 37), (70, 67), (15, 2)]], ids=["decode", "prefill"]
)
def test_paged_attention_over_shuffled_blocks_reads_nothing_unwritten(
    rand, dtype, heads, key_heads, size, window, spans
):
    """A span is a sequence's first position in this step, and its number of tokens. A window comes with sinks."""
    sinks = rand(heads, dtype=dtype) + 2 if window else None
    cache = torch.full((30, LAYERS, 2, BLOCK_SIZE, key_heads, size), torch.nan, dtype=dtype, device=DEVICE)
    free, most = random.Random(0).sample(range(30), 30), max(count for _, count in spans)
    most = most if most == 1 else attention.prefill_tile_tokens(heads // key_heads, size)
    query = rand(sum(count for _, count in spans) + (most == 1), heads, size, dtype=dtype)
    tiles, addresses, expected, row, offset = [], [], [], 0, 2 * cache[0, 0].numel()
    for first, count in spans:
        keys_values, table = rand(2, first + count, key_heads, size, dtype=dtype), len(addresses)
        addresses += [cache[free.pop()].data_ptr() for _ in range(0, first + count, BLOCK_SIZE)]
        kept = range(max(0, first - window + 1) if window else 0, first + count)
        blocks = ints([addresses[table + position // BLOCK_SIZE] for position in kept])
        attention.write_to_cache(*keys_values[:, kept.start :], ints(list(kept)), blocks, offset)
        tiles += [Tile(row + at, min(most, count - at), first + at, table, 0) for at in range(0, count, most)]
        visible = (
            torch.ones(count, first + count, dtype=torch.bool, device=DEVICE)
            .tril(first)
            .triu(first - (window or 999) + 1)
        )
        own = query[None, row : row + count].float()
        expected.append(reference.attention(own, *keys_values[:, None].float(), visible[None], 0.3, sinks)[0])
        row += count
    output = torch.zeros_like(query)
    padded = Tiles(ints([*tiles, PADDING]), most)
    attention.paged_attention(query, padded, ints(addresses), key_heads, offset, 0.3, output, window, sinks)
    assert_close(output[:row], torch.cat(expected), dtype)
    assert not output[row:].any() and cache[:, :2].isnan().all()


@each_dtype
@pytest.mark.parametrize(("stored", "width"), [("nf4", 192), ("nf4", 256), ("floats", 80), ("transposed", 80)])
@pytest.mark.parametrize("counts", [[3, 0, 20, 1], [0, 70, 0, 2]], ids=["decode", "prefill"])
def test_each_row_is_multiplied_by_its_own_expert(rand, dtype, stored, width, counts):
    matrices, inputs = rand(4, 72, width, dtype=dtype) / width**0.5, rand(sum(counts), width, dtype=dtype)
    matrices = matrices.mT.contiguous().mT if stored == "transposed" else matrices
    weights = ExpertWeights.quantized(matrices) if stored == "nf4" else ExpertWeights(matrices)
    bounds = ints([0, *itertools.accumulate(counts)])
    assert_close(
        experts.grouped_linear(inputs, weights, bounds), grouped_linear(inputs.float(), weights, bounds), dtype
    )


@each_dtype
def test_a_delta_nets_step_updates_each_rows_own_state_and_starts_a_new_one_from_zeros(rand, dtype):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 24}
    layer = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=8, linear_value_head_dim=48, **sizes), 0)
    layer.conv1d.weight = torch.nn.Parameter(rand(layer.conv_dim, 1, 4, dtype=dtype), requires_grad=False)
    inputs = mixers.DeltaInputs(
        rand(3, layer.conv_dim, dtype=dtype), -rand(3, 4).abs(), rand(3, 4, dtype=dtype).sigmoid()
    )
    state = mixers.empty_state(layer, 3, DEVICE)
    for each in state:
        each[0] = rand(*each.shape[1:])
    expected, after = mixers.delta_rule(layer, mixers.DeltaInputs(*(each[:, None].float() for each in inputs)), state)
    blocks = torch.cat([torch.zeros(3, 16, device=DEVICE), *(each.flatten(1) for each in state)], dim=1)
    blocks[1:, 16:] = torch.nan
    states = delta_net.States(ints([blocks[0].data_ptr(), blocks[1].data_ptr(), 0]), 16, ints([9, 0, 0]))
    delta_net.delta_step(*inputs, layer.conv1d.weight[:, 0], 24, states, output := rand(3, 4, 48, dtype=dtype))
    assert_close(output, expected[:, 0], dtype)
    assert_close(blocks[:2, 16:], torch.cat([each[:2].flatten(1) for each in after], dim=1), torch.float32)
    assert not blocks[:, :16].any() and blocks[2, 16:].isnan().all()


@each_dtype
@pytest.mark.parametrize(("width", "heights"), [(300, [272, 16, 48]), (1100, [40]), (64, [96, 96])])
@pytest.mark.parametrize("counts", [[1, 1, 1, 1, 1], [5, 20, 2, 17, 3]], ids=["decode", "prefill"])
def test_lora_gives_each_tile_its_own_adapter_of_any_rank(rand, dtype, width, heights, counts):
    # By slot, then by module. Module 0 is another layer's.
    ranks, owners = [[0, 0, 0, 0], [4, 1, 16, 3], [8, 33, 0, 20]], [2, 0, 1, 1, 2]
    pairs = [
        [
            (rand(width, rank, dtype=dtype) / width**0.5, rand(rank, height, dtype=dtype))
            for rank, height in zip(row, [8, *heights], strict=False)
        ]
        for row in ranks
    ]
    slots = ints([[[down.data_ptr(), up.data_ptr(), len(up)] for down, up in row] for row in pairs])
    starts, inputs = [0, *itertools.accumulate(counts)], rand(sum(counts) + 1, width, dtype=dtype)
    tiles = [Tile(start, count, 0, 0, slot) for start, count, slot in zip(starts, counts, owners, strict=False)]
    found, expected = (
        inputs.new_full((len(inputs), sum(heights)), 7),
        torch.zeros(len(inputs), sum(heights), device=DEVICE),
    )
    lora.lora(inputs, Tiles(ints([*tiles, PADDING]), max(counts)), slots, 1, heights, 33, found)
    for tile in tiles:
        rows = slice(tile.first_row, tile.first_row + tile.num_tokens)
        for (down, up), part in zip(pairs[tile.lora_slot][1:], expected[rows].split(heights, dim=1), strict=True):
            reference.add_lora(inputs[rows].float(), down.float(), up.float(), part)
    assert_close(found[:-1], expected[:-1], dtype)
    assert (found[-1] == 7).all()


def quantized(kind, dense, bias):
    if kind == "int8":
        codes, scales, _ = int8_vectorwise_quant(dense.half())
        return LinearWeight(codes, bias, row_scales=scales)
    codes, state = quantize_4bit(dense, blocksize=64, quant_type=kind)
    return LinearWeight(codes, bias, quant_state=state)


@each_dtype
@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize(
    ("rows", "height", "width", "biased"), [(1, 70, 192, True), (19, 128, 1280, False), (64, 33, 128, True)]
)
def test_quantized_matmul(rand, dtype, kind, rows, height, width, biased):
    weight = quantized(kind, rand(height, width, dtype=dtype), rand(height, dtype=dtype) if biased else None)
    inputs = rand(rows, width, dtype=dtype)
    assert matmul.supports(weight)
    assert_close(matmul.quantized_matmul(inputs, weight).sum(0), reference.linear(inputs, weight), dtype)


def test_weights_that_the_product_cannot_read_are_left_to_the_library(rand):
    codes, nested = quantize_4bit(rand(64, 256), blocksize=64, compress_statistics=True)
    others = [LinearWeight(rand(8, 64)), LinearWeight(codes, quant_state=nested), quantized("int8", rand(8, 72), None)]
    assert not any(map(matmul.supports, others))


def run_ptx(code, word):
    """Carry out the lookup's few instructions as the PTX manual defines them, since the interpreter cannot."""
    registers = {"$4": word}
    for line in code.splitlines()[1:-1]:
        operation, target, *names = line.replace(",", "").rstrip(";").split()
        a, b, *rest = (registers[name] if name in registers else int(name, 0) for name in names)
        if operation == "prmt.b32":
            selectors = [rest[0] >> 4 * place & 15 for place in range(4)]
            assert max(selectors) < 8, "a selector's top bit would replicate a sign"
            result = int.from_bytes(bytes((b << 32 | a).to_bytes(8, "little")[n] for n in selectors), "little")
        elif operation == "lop3.b32":
            rows = ((a >> bit & 1) << 2 | (b >> bit & 1) << 1 | rest[0] >> bit & 1 for bit in range(32))
            result = sum((rest[1] >> row & 1) << bit for bit, row in enumerate(rows))
        else:
            result = {"and.b32": a & b, "shr.u32": a >> b % 32}[operation]
        registers[target] = result
    return [registers[f"${number}"] >> shift & 0xFFFF for number in range(4) for shift in (0, 16)]


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_ptx_lookup_gives_every_codes_value_in_every_place(kind, dtype):
    bits, numbers = get_4bit_type(kind, device="cpu").to(dtype).view(torch.uint16).tolist(), random.Random(0)
    for place, byte in itertools.product(range(4), range(256)):
        packed = bytearray(numbers.randbytes(4))
        packed[place] = byte
        expected = [bits[each >> 4] for each in packed] + [bits[each & 15] for each in packed]
        assert run_ptx(matmul.lookup_ptx(kind, dtype), int.from_bytes(packed, "little")) == expected


def settings(*rows):
    return torch.tensor(rows, dtype=torch.float64, device=DEVICE)


@each_dtype
@pytest.mark.parametrize("vocabulary", [291, 20_001])
def test_sampling_without_a_nucleus_draws_the_references_token(rand, dtype, vocabulary):
    logits, numbers = 3 * rand(8, vocabulary + 5, dtype=dtype)[:, :vocabulary], random.Random(0)
    logits[1, [vocabulary - 1, 7]] = 50
    rows = [(temperature, 1, numbers.random(), -math.inf) for temperature in (0, 0, 0.2, 0.7, 1, 1.5)]
    given = settings(*rows, (1, 1, 0.6, 5), (1, 1, 1 - 2**-53, float(logits[7].max())))
    found, expected = sampling.sample(logits, given), reference.sample(logits, given)
    assert found[:, 0].tolist() == expected[:, 0].tolist() and found[1, 0] == 7
    assert torch.allclose(found[:, 1], expected[:, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("top_p", "least", "expected"),
    [
        (0.8, -math.inf, [0, 0.556, 0.167, 0.278]),
        (0.01, -math.inf, [0, 1, 0, 0]),
        (0.7, math.log(0.12), [0, 0.667, 0, 0.333]),
    ],
)
def test_sampling_a_nucleus_follows_the_references_distribution(top_p, least, expected):
    draws, logits = 200, torch.tensor([[0.1, 0.5, 0.15, 0.25]], device=DEVICE).log()
    given = settings(*((1, top_p, (number + 0.5) / draws, least) for number in range(draws)))
    for found in (
        sampling.sample(logits.repeat(draws, 1), given),
        reference.sample(logits.repeat(draws, 1), given),
    ):
        counts = Counter(found[:, 0].tolist())
        assert [counts[token] / draws for token in range(4)] == pytest.approx(expected, abs=0.04)
        assert set(counts) == {token for token, share in enumerate(expected) if share}


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_marks_rows_that_are_not_numbers_and_stays_within_the_vocabulary(temperature):
    rows = [[0, math.nan, 1], [math.inf, 0, 1], [-math.inf] * 3, [-math.inf, 0, -math.inf]]
    logits, given = torch.tensor(rows, device=DEVICE), settings(*[(temperature, 0.9, 0.99, -math.inf)] * 4)
    for found in (sampling.sample(logits, given), reference.sample(logits, given)):
        assert found[:, 1].isnan().tolist() == [True, True, True, False]
        assert set(found[:, 0].tolist()) <= {0, 1, 2} and found[3, 0] == 1
