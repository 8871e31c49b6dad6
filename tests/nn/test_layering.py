"""The paper's main promise: the stream asks for no change to a base model."""

import ast
from importlib.util import find_spec
from pathlib import Path


def imports_of(module):
    for node in ast.walk(ast.parse(Path(find_spec(module).origin).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_base_models_never_import_the_stream_however_indirectly():
    reached = ["deeptimestream.nn.bases"]
    for module in reached:
        reached += {name for name in imports_of(module) if "deeptimestream" in name} - {*reached}
    assert "deeptimestream.nn.attention" in reached
    assert [name for name in reached if name.startswith("deeptimestream.nn.stream")] == []
