"""The element-wise functions of training: their gradients against autograd, and their compilation."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from greenroom.core.kernels import reference, training

EPSILON, HEADS, KEYS, SIZE, WIDTH = 1e-6, 4, 2, 16, 48


def arguments(tokens, device="cpu", dtype=torch.float32):
    numbers = torch.Generator().manual_seed(tokens)

    def rand(*shape):
        return torch.randn(*shape, generator=numbers).to(device, dtype)

    def rows():
        return rand(tokens, WIDTH)

    angles, gains, qkv = (
        rand(tokens, SIZE // 2).float(),
        (rand(SIZE), rand(SIZE)),
        rand(tokens, HEADS + 2 * KEYS, SIZE),
    )
    rotation, grad_heads = (angles.cos(), angles.sin()), [rand(tokens, count, SIZE) for count in (HEADS, KEYS, KEYS)]
    labels = torch.randint(WIDTH, (tokens + 3,), generator=numbers).to(device)[3:]
    return {
        training.rms_norm: (rows(), rand(WIDTH), EPSILON),
        training.add_rms_norm: (rows(), rows(), rand(WIDTH), EPSILON),
        training.rms_norm_backward: (rows(), rows(), rows(), rand(WIDTH), EPSILON),
        reference.swiglu: (rand(tokens, 2 * WIDTH),),
        training.swiglu_backward: (rows(), rand(tokens, 2 * WIDTH)),
        training.rope: (qkv, *rotation, gains, EPSILON, KEYS),
        training.rope_backward: (*grad_heads, qkv, *rotation, gains, EPSILON),
        training.log_probs: (rows(), labels, torch.tensor(0.7, device=device)),
    }


def gradient(function, inputs, grad_outputs):
    return torch.autograd.functional.vjp(function, inputs, grad_outputs)[1]


def test_each_backward_function_gives_autograds_gradient_and_its_forwards_output():
    given = arguments(5)
    grad_norm, grad_hidden, hidden, gain, _ = given[training.rms_norm_backward]
    norm = lambda inputs: torch.nn.functional.rms_norm(inputs, gain.shape, gain, EPSILON)  # noqa: E731
    expected = grad_hidden + gradient(norm, hidden, grad_norm), norm(hidden)
    torch.testing.assert_close(training.rms_norm_backward(*given[training.rms_norm_backward]), expected)

    grad_gated, gate_up = given[training.swiglu_backward]
    expected = gradient(reference.swiglu, gate_up, grad_gated), reference.swiglu(gate_up)
    torch.testing.assert_close(training.swiglu_backward(grad_gated, gate_up), expected)

    logits, labels, temperature = given[training.log_probs]
    chosen = lambda inputs: -torch.nn.functional.cross_entropy(inputs / temperature, labels, reduction="none")  # noqa: E731
    expected = chosen(logits), gradient(chosen, logits, torch.ones(5))
    torch.testing.assert_close(training.log_probs(logits, labels, temperature), expected)


@pytest.mark.parametrize("has_norms", [False, True])
def test_ropes_backward_gives_autograds_gradient(has_norms):
    *grad_heads, qkv, cos, sin, gains, _ = arguments(5)[training.rope_backward]
    gains = gains if has_norms else None

    def forward(inputs):
        return *training.rope(inputs, cos, sin, gains, EPSILON, KEYS), inputs[:, -KEYS:]

    found = training.rope_backward(*grad_heads, qkv, cos, sin, gains, EPSILON)
    torch.testing.assert_close(found, gradient(forward, qkv, tuple(grad_heads)))


@pytest.mark.parametrize("function", arguments(2), ids=lambda function: function.__name__)
def test_one_compilation_serves_any_number_of_tokens(function):
    """The first count equals other sizes, which tempts the compiler to tie them together."""
    torch.compiler.reset()
    fused = training.compiled(function, counter := CompileCounter())
    for tokens in (SIZE, WIDTH, 2048):
        torch.testing.assert_close(fused(*arguments(tokens)[function]), function(*arguments(tokens)[function]))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("function", arguments(2), ids=lambda function: function.__name__)
def test_fused_by_the_real_compiler_each_gives_the_same_numbers(function, device):
    torch.compiler.reset()
    fused = training.compiled(function)
    for number, tokens in enumerate((SIZE, 1040)):
        given = arguments(tokens, device, torch.bfloat16)[function]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(fused(*given), function(*given), atol=0.05, rtol=0.02)
