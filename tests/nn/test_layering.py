"""What may import what."""

import ast
from importlib.util import find_spec
from pathlib import Path


def imports_of(module):
    """The package's own modules that `module` imports."""
    for node in ast.walk(ast.parse(Path(find_spec(module).origin).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if "deeptimestream" in alias.name)
        elif isinstance(node, ast.ImportFrom) and "deeptimestream" in node.module:
            yield node.module
            if find_spec(node.module).submodule_search_locations:
                yield from filter(find_spec, (f"{node.module}.{each.name}" for each in node.names))


def reached_from(start):
    reached = [start]
    for module in reached:
        reached += {*imports_of(module)} - {*reached}
    return reached


def test_operations_know_nothing_of_layers_or_data():
    packages = {name.split(".")[1] for name in reached_from("deeptimestream.ops.functional")}
    assert not packages & {"nn", "data"}


def test_no_layer_or_optimiser_picks_a_back_end():
    layers = [name for name in reached_from("deeptimestream.nn.network") if ".nn." in name]
    modules = [*layers, "deeptimestream.nn.stream.padded", "deeptimestream.training.optimisers"]
    used = {name.split(".")[2] for each in modules for name in imports_of(each) if ".ops." in name}
    assert not used & {"dispatch", "cpu", "cuda", "reference"}


def test_base_models_never_import_the_stream_however_indirectly():
    """The paper's main promise: the stream asks for no change to a base model."""
    reached = reached_from("deeptimestream.nn.bases")
    assert "deeptimestream.nn.attention" in reached
    assert [name for name in reached if name.startswith("deeptimestream.nn.stream")] == []
