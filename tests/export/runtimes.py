import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

OLDEST = Path(__file__).parents[2] / ".venv" / "oldest-onnxruntime"
FAULTY = {"Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Sign"}  # on int64, before 1.32


def on_the_oldest_onnxruntime(setup, calls):
    """`run(*call)` for each call, in a process where `setup` has defined `run`."""
    if not OLDEST.is_dir():
        pytest.skip("`make test` installs the oldest onnxruntime")
    script = f"""
import onnxruntime, pickle, runpy, sys
assert onnxruntime.__file__.startswith({str(OLDEST)!r})
{setup}
pickle.dump([run(*call) for call in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": str(OLDEST)}
    output = subprocess.check_output(command, input=pickle.dumps(calls), env=environment)
    return pickle.loads(output)
