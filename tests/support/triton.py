"""Makes Triton importable. Without a GPU its kernels are interpreted, which shows their arithmetic but no races."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

LIBRARY = str(Path(__file__).parents[2] / ".venv" / "triton")
"""Where `packaging/run.py test` installs it."""

sys.path.append(LIBRARY)
try:
    triton = pytest.importorskip("triton", reason="needs Triton, which has builds for Linux")
    importlib.import_module("triton.runtime.interpreter")
finally:
    sys.path.remove(LIBRARY)

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# The interpreter has no bfloat16 product, and a card rounds float32 in its own.
DTYPES = [torch.float16, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32]
on_any_device = pytest.mark.gpu if DEVICE.type == "cuda" else []
"""Has `-m gpu` choose these tests too, where there is one."""


def assert_close(found, expected, dtype):
    """Within a few of the precision's roundings, as a whole and in every place."""
    found, expected = found.float().cpu(), expected.float().cpu()
    bound = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert found.shape == expected.shape
    assert (found - expected).norm() <= bound * expected.norm()
    assert (found - expected).abs().max() <= 2 * bound * expected.abs().max()
