import numpy as np
import onnx.parser
import onnxruntime
import pytest
from export.runtimes import FAULTY, on_the_oldest_onnxruntime
from onnxscript import ir

from deeptimestream.exporting.integers import replace_int64_comparisons

LOW, HIGH = 5, 2**32 + 2**31
CASES = {
    "Max(a)": lambda a, b: a,
    "Max(a, b, low)": lambda a, b: np.maximum(a, b).clip(LOW),
    "Min(a, b)": np.minimum,
    "Clip(a, low)": lambda a, b: a.clip(LOW),
    'Clip(a, "", high)': lambda a, b: a.clip(None, HIGH),
    "Clip(a, low, high)": lambda a, b: a.clip(LOW, HIGH),
    "Clip(a, high, low)": lambda a, b: a.clip(HIGH, LOW),
    "Sign(a)": lambda a, b: np.sign(a),
    "ReduceMax(a)": lambda a, b: a.max(keepdims=True),
    "ReduceMax<keepdims=0>(a, last)": lambda a, b: a.max(-1),
    "ReduceMin(a, last)": lambda a, b: a.min(-1, keepdims=True),
    "ReduceMin<keepdims=0>(a)": lambda a, b: a.min(),
    """If(yes) <then_branch = t () => (int64[n, m] x) { x = Min(a, b) },
        else_branch = e () => (int64[n, m] y) { y = Max(a, b) }>""": np.minimum,
}


@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_replacements_are_exact_for_every_size_of_integer(oldest):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        g (int64[n, m] a, int64[n, m] b) => ({",".join(f"o{n}" for n in range(len(CASES)))})
        <int64 low = {{{LOW}}}, int64 high = {{{HIGH}}}, int64[1] last = {{-1}}, bool yes = {{1}}>
        {{ {" ".join(f"o{n} = {case}" for n, case in enumerate(CASES))} }}""")
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    replace_int64_comparisons(model)
    for node in model.graph.all_nodes():
        assert node.op_type not in FAULTY or node.inputs[0].producer().op_type in {"Cast", "Where"}
    graph, random = ir.to_proto(model).SerializeToString(), np.random.default_rng(0)

    centres = [0, 2**31, -(2**32), 1_800_000_000_000_000, 2**63 - 2**33, 2**33 - 2**63]
    pairs = [centre + random.integers(-(2**33), 2**33, (2, 32, 16)) for centre in centres]
    pairs += [random.choice([-(2**63), -1, 0, 2**63 - 2, 2**63 - 1], (2, 32, 2))]
    calls = [(None, {"a": a, "b": b}) for a, b in pairs]
    if oldest:
        setup = f"run = onnxruntime.InferenceSession({graph!r}).run"
        results = on_the_oldest_onnxruntime(setup, calls)
    else:
        results = [onnxruntime.InferenceSession(graph).run(*call) for call in calls]
    for pair, outputs in zip(pairs, results, strict=True):
        for (case, oracle), output in zip(CASES.items(), outputs, strict=True):
            np.testing.assert_array_equal(output, oracle(*pair), case, strict=True)
