"""Every kernel compiles for real GPUs, and fits in their shared memory. That needs no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import deeptimestream.ops.cuda

pytest.importorskip("triton")
CARDS = [(86, 99 << 10), pytest.param(90, 227 << 10, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("capability", "shared_bytes"), CARDS)
def test_every_kernel_compiles(capability, shared_bytes):
    done = subprocess.run(
        [sys.executable, "-m", "device.compile", str(capability), str(shared_bytes)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = set(re.findall(r"cuda\.(\w+)\.", done.stdout))
    files = Path(deeptimestream.ops.cuda.__file__).parent.glob("*.py")
    assert compiled == {file.stem for file in files} - {"__init__", "backend", "tiles"}
