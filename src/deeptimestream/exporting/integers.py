"""Replaces the int64 operators that onnxruntime before 1.32 gets wrong past 2^31."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from onnxscript import ir

INT64, DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE
Tape = ir.tape.Tape


def replace_int64_comparisons(model: ir.Model) -> None:
    """In place, subgraphs too. The replacements are exact for every int64."""
    for node in list(model.graph.all_nodes()):
        if node.op_type in _REPLACEMENTS and node.outputs[0].dtype == INT64:
            assert node.graph is not None
            tape = Tape()
            result = _REPLACEMENTS[node.op_type](tape, node)
            for number, new in enumerate(tape.nodes):  # or a subgraph might repeat an outer name
                new.outputs[0].name = f"{node.outputs[0].name}.{number}"
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], tape.nodes, node.outputs, [result]
            )


def _constant(tape: Tape, value: float) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value))})


def _choose(tape: Tape, comparison: str, a: ir.Value, b: ir.Value | None) -> ir.Value:
    return a if b is None else tape.op("Where", [tape.op(comparison, [a, b]), a, b])


def _extreme(comparison: str, tape: Tape, node: ir.Node) -> ir.Value:
    first = tape.op("Identity", node.inputs[:1])
    return reduce(partial(_choose, tape, comparison), node.inputs[1:], first)


def _clip(tape: Tape, node: ir.Node) -> ir.Value:
    value = tape.op("Identity", node.inputs[:1])
    for comparison, bound in zip(("Greater", "Less"), node.inputs[1:], strict=False):
        value = _choose(tape, comparison, value, bound)
    return value


def _sign(tape: Tape, node: ir.Node) -> ir.Value:
    sign = tape.op("Sign", [tape.op("Cast", node.inputs, {"to": DOUBLE})])
    return tape.op("Cast", [sign], {"to": INT64})


def _reduce(loser: float, tape: Tape, node: ir.Node) -> ir.Value:
    """A double holds half of an int64: reduce the high halves, and then the winners' low halves."""
    values, *axes = node.inputs
    unit = _constant(tape, 2**32)
    quotient = tape.op("Div", [values, unit])
    remainder = tape.op("Sub", [values, tape.op("Mul", [quotient, unit])])
    high, low = (tape.op("Cast", [half], {"to": DOUBLE}) for half in (quotient, remainder))

    def best(half: ir.Value, **changes: int) -> ir.Value:
        attributes = {name: each.value for name, each in node.attributes.items()}
        return tape.op(node.op_type, [half, *axes], attributes | changes)

    wins = tape.op("Equal", [high, best(high, keepdims=1)])
    low = tape.op("Where", [wins, low, _constant(tape, loser)])
    high, low = (tape.op("Cast", [best(half)], {"to": INT64}) for half in (high, low))
    return tape.op("Add", [tape.op("Mul", [high, unit]), low])


_REPLACEMENTS: dict[str, Callable[[Tape, ir.Node], ir.Value]] = {
    "Clip": _clip,
    "Max": partial(_extreme, "Greater"),
    "Min": partial(_extreme, "Less"),
    "ReduceMax": partial(_reduce, -np.inf),
    "ReduceMin": partial(_reduce, np.inf),
    "Sign": _sign,
}
