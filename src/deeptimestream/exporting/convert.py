"""From the module to an ONNX file, with every named axis left free."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from onnxscript import opset20
from onnxscript.ir.passes.common import (
    ClearMetadataAndDocStringPass,
    RemoveUnusedNodesPass,
    ShapeInferencePass,
)

from deeptimestream.errors import InputError
from deeptimestream.exporting.graph import Graph
from deeptimestream.exporting.inputs import Input
from deeptimestream.exporting.integers import replace_int64_comparisons

OPSET = 20  # the exporter's default rises with PyTorch, past what older runtimes read


def convert(graph: Graph, inputs: dict[str, Input], path: Path) -> None:
    # The tracer would take a size of 0 or 1 for a constant, and equal sizes for one axis.
    sizes: dict[str, int] = {}
    example, free = {}, {}
    for name, (dtype, shape, _) in inputs.items():
        free[name] = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        fixed = [
            sizes.setdefault(s, 5 + 2 * len(sizes)) if isinstance(s, str) else s for s in shape
        ]
        example[name] = torch.zeros(fixed, dtype=getattr(torch, dtype))
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                graph.eval(),
                kwargs={"request": example},
                dynamic_shapes={"request": free},
                input_names=list(inputs),
                output_names=list(graph.outputs),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if not graph.network.custom.names:
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{' or '.join(graph.network.custom.names.values())} cannot be exported ({cause}). "
            "Use only what torch.export can trace: no branch on a tensor's values."
        ) from error
    assert program is not None
    ShapeInferencePass(strict_mode=False)(program.model)  # the exporter leaves some types out
    replace_int64_comparisons(program.model)
    RemoveUnusedNodesPass()(program.model)  # or onnxruntime warns of unused constants
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the exporter's paths
    program.save(path)


def _squeeze(x: Any, dim: int) -> Any:
    """PyTorch leaves a longer axis alone, as that of several objectives, where ONNX would fail."""
    axes: Any = [dim]
    is_single = len(x.shape) and x.shape[dim] == 1
    return opset20.Squeeze(x, axes) if is_single else opset20.Identity(x)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notices are about its own internals, and the result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
