"""The Triton kernels compile for the cards that users have."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.triton import triton  # noqa: F401 - it skips these tests where there is none

ROOT = Path(__file__).parents[3]
CONSUMER_SHARED_BYTES = 99 * 1024


@pytest.mark.parametrize("capability", [89, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 86, 90, 120))])
def test_every_kernel_compiles_within_a_consumer_cards_shared_memory(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    shared = json.loads(done.stdout.splitlines()[-1])
    source = "".join(path.read_text() for path in (ROOT / "core" / "kernels" / "triton").glob("*.py"))
    assert set(shared) == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert max(shared.values()) <= CONSUMER_SHARED_BYTES, shared
