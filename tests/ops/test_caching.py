"""Compiled kernels on disk, tried on a copy of the package in processes of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deeptimestream

PROBE = """
from deeptimestream.helper import scaled
from deeptimestream.ops.cpu.simd import kernel

@kernel
def probe():
    return scaled(2)
"""
HELPER = """
from deeptimestream.ops.cpu.simd import inline
from deeptimestream.units import SECOND

@inline
def scaled(x):
    return x * SECOND
"""
CALL = "from deeptimestream.probe import probe; print(probe(), len(probe.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    copy, source = tmp_path / "site" / "deeptimestream", Path(deeptimestream.__file__).parent
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "probe.py").write_text(PROBE)
    (copy / "helper.py").write_text(HELPER)
    return copy


def run(package, program, **variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_CACHE", "XDG", "MPL"))}
    variables = kept | {"PYTHONPATH": package.parent} | variables
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_a_kernel_is_compiled_again_just_when_something_that_it_imports_changes(package):
    assert run(package, CALL) == "2000000 0"
    edit(package / "model/model.py", "import", "import ")
    assert run(package, CALL) == "2000000 1"
    edit(package / "helper.py", "x * SECOND", "-x * SECOND")
    assert run(package, CALL) == "-2000000 0"
    edit(package / "units.py", "1_000_000", "7")
    assert run(package, CALL) == "-14 0"


def test_it_runs_with_nowhere_to_keep_kernels_and_leaves_nothing_behind(package, tmp_path):
    # A file in a folder's place stops root too, which permissions do not.
    home, temporary = tmp_path / "home", tmp_path / "temporary"
    for path in [home, *(file.with_name("__pycache__") for file in package.rglob("__init__.py"))]:
        path.touch()
    temporary.mkdir()
    program = f"import deeptimestream.nn, deeptimestream.reports.figures; {CALL}"
    assert run(package, program, HOME=home, TMPDIR=temporary) == "2000000 0"
    assert not [*tmp_path.rglob("*.nb[ic]"), *temporary.iterdir()]
