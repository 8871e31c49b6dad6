"""Every operation on every back end. A new entry in `CASES` inherits all of it."""

import dataclasses
import itertools
from contextlib import nullcontext

import pytest
import torch
from device.stand_in import DEVICE
from torch import randn

from deeptimestream import InputError
from deeptimestream.ops import functional
from deeptimestream.ops.cpu import backend as cpu
from deeptimestream.ops.cpu import launch
from deeptimestream.ops.dispatch import backend_for, gpu_kernels, reference_forms
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.modes import DEFAULT_MODES, Modes
from deeptimestream.ops.reference import backend as reference
from deeptimestream.units import DAY, HOUR, YEAR


def leaf(*shape, scale=1):
    return (scale * randn(shape)).requires_grad_()


def layer(outputs, inputs):
    return leaf(outputs, inputs, scale=inputs**-0.5), leaf(outputs)


def random_history(longest, queries=40):
    """Overlapping windows with gaps between runs, some empty, and the size of their table."""
    length = torch.randint(longest + 1, (queries,)) * (torch.rand(queries) > 0.15)
    start = (torch.randint(3, (queries,)) + (torch.rand(queries) < 0.2) * longest).cumsum(0)
    query = torch.arange(queries).repeat_interleave(torch.randint(1, 4, (queries,)))
    return JaggedHistory.of(start, length, query), int((start + length).max()) + 1


# Each makes an operation's arguments from a width, and a count of rows or of events in a window.


def embedding_bags(size, count):
    def bags(rows):
        offsets = torch.cat([torch.zeros(1).long(), torch.randint(4, (count,)).cumsum(0)])
        tokens = int(offsets[-1])
        return offsets, torch.randint(rows, (tokens,), dtype=torch.int32), randn(tokens)

    return [leaf(30, size), leaf(5, 7)], [bags(30), bags(5)]


def linear(size, count):
    return leaf(count, size), *layer(3, size)


def perceptron(size, count, adapting=True):
    sizes = [size, 200, 72, 2]
    layers = [layer(outputs, inputs) for inputs, outputs in itertools.pairwise(sizes)]
    gates = [(leaf(n), randn(n), torch.rand(n) + 0.1) for n in sizes[1:-1]]
    return leaf(5 * count, size), layers, gates, adapting


def pool(size, count, weighted=True):
    history, events = random_history(count)
    return leaf(events, size), history, leaf(history.query_pairs) if weighted else None


def attention(size, count):
    history, events = random_history(count)
    network = layer(80, 4 * size), layer(40, 80), leaf(1, 40, scale=0.2)
    return leaf(len(history.query), size), leaf(events, size), history.by_candidate, *network


def gru(size, count):
    history, events = random_history(count // 3)
    return leaf(events, 3 * size), *layer(3 * size, size), history


def augru(size, count):
    arguments = gru(size, count)
    return *arguments, torch.rand(arguments[-1].query_pairs).requires_grad_()


def decayed_history_match(size, count, modes=DEFAULT_MODES):
    history, events = random_history(count)
    event_time = 57 * YEAR + (torch.rand(events) * 27).exp().long().cumsum(0)
    time = event_time[history.start + history.length]
    now = time - (torch.rand(len(time)) * 28).exp().long()  # at times before the newest events
    vectors = randn(events, size), randn(len(history.query), size)
    return *vectors, history, event_time, time, now, torch.tensor(modes.table), randn(modes.count)


def sampled_softmax_loss(size, count, negatives=48, sharpness=1):
    return leaf(count, size, scale=sharpness), leaf(count, size), leaf(negatives, size)


def adagrad_step(size, count):
    rows = torch.randint(200, (9 * count,))
    return randn(300, size), torch.rand(300), rows, randn(len(rows), size), 0.1, 2.0


CASES = [
    (embedding_bags, {}),
    (linear, {}),
    (perceptron, {}),
    (perceptron, {"adapting": False}),
    (pool, {}),
    (pool, {"weighted": False}),
    (attention, {}),
    (gru, {}),
    (augru, {}),
    (decayed_history_match, {}),
    (decayed_history_match, {"modes": Modes((HOUR, 9 * DAY), (8 * HOUR,), 3 * DAY)}),
    (sampled_softmax_loss, {}),
    (sampled_softmax_loss, {"negatives": 256, "sharpness": 10}),
    (sampled_softmax_loss, {"negatives": 21, "sharpness": 10}),
    (sampled_softmax_loss, {"negatives": 0}),
    (adagrad_step, {}),
]
every_case = pytest.mark.parametrize(
    ("make", "options"), CASES, ids=["-".join([make.__name__, *own]) for make, own in CASES]
)
both_forms = pytest.mark.parametrize("forms", [nullcontext, reference_forms])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Turns its kernels on, and gives their device and type."""
    if request.param == "cpu":
        yield "cpu", torch.float32
        return
    pytest.importorskip("triton")
    with gpu_kernels():
        yield DEVICE.type, torch.float32


def mapped(change, value):
    """`value`, with `change` applied to each tensor within it."""
    if isinstance(value, JaggedHistory):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return JaggedHistory(*mapped(change, fields))
    if isinstance(value, list | tuple):
        return [mapped(change, each) for each in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def copied(arguments, device="cpu", dtype=torch.float32):
    def copy(x):
        kind = dtype if x.is_floating_point() else x.dtype
        return x.detach().to(device, kind, copy=True).requires_grad_(x.requires_grad)

    return mapped(copy, arguments)


def replaced(arguments, old, new):
    return mapped(lambda x: new if x is old else x, arguments)


def call(make, arguments):
    return tensors_in(getattr(functional, make.__name__)(*arguments))


def gradients(outputs, inputs):
    if outputs and (output := outputs[0]).requires_grad:
        output.backward(torch.arange(output.numel()).cos().view_as(output).to(output))
    leaves = [x for x in inputs if x.requires_grad]
    return [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in leaves]


def results(make, arguments):
    """The outputs, the arguments afterwards, and their gradients."""
    outputs, inputs = call(make, arguments), tensors_in(arguments)
    return [x.detach().cpu().double() for x in (*outputs, *inputs, *gradients(outputs, inputs))]


def test_every_operation_has_a_case_and_a_form_in_every_back_end(backend):
    own = backend_for(torch.zeros(1, device=backend[0])).__all__
    assert {*own} - {"lookups"} == {*reference.__all__} == {make.__name__ for make, _ in CASES}


def test_the_reference_serves_other_types_autocast_and_whoever_asks(backend):
    x = torch.zeros(1, device=backend[0], dtype=backend[1])
    for context in (reference_forms(), torch.autocast(backend[0])):
        with context:
            assert backend_for(x) is reference
    assert backend_for(x.double()) is reference
    assert backend_for(x) is not reference


@every_case
@pytest.mark.parametrize("shares", [1, 3])
@pytest.mark.parametrize(("size", "count"), [(1, 70), (18, 0), (18, 1), (36, 70), (70, 7)])
def test_results_and_gradients_are_the_references(
    backend, make, options, size, count, shares, monkeypatch
):
    if backend_for(torch.zeros(1, device=backend[0])) is not cpu and shares > 1:
        pytest.skip("only the CPU has shares")
    monkeypatch.setattr(launch, "_parts", lambda work: shares)
    arguments = make(size, count, **options)
    found = results(make, copied(arguments, *backend))
    expected = results(make, copied(arguments, dtype=torch.float64))
    for ours, theirs in zip(found, expected, strict=True):
        scale = max(float(theirs.abs().max()), 1) if theirs.numel() else 1
        if backend[0] == "cuda" and make in (attention, gru, augru):  # in lower precision
            assert (ours - theirs).norm() <= 0.1 * theirs.norm() + 1e-2
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-5 * scale)


@every_case
def test_a_tensor_changed_in_place_before_backward_raises(backend, make, options):
    arguments = make(6, 3, **options)
    own = copied(arguments, *backend)
    expected = gradients(call(make, own), tensors_in(own))
    for position in range(len(tensors_in(arguments)) + 1 if expected else 0):
        own = copied(arguments, *backend)
        outputs, inputs = call(make, own), tensors_in(own)
        [*inputs, *outputs][position].detach().add_(1)
        try:
            found = gradients(outputs, inputs)
        except RuntimeError as error:
            assert "has been modified" in str(error)
        else:  # as in PyTorch, the backward pass may have had no use for it
            torch.testing.assert_close(found, expected)


def test_a_step_of_adagrad_counts_as_a_change_in_place(backend):
    weight, *others = copied(adagrad_step(6, 7), *backend)
    loss = weight.requires_grad_().square().sum()
    functional.adagrad_step(weight, *others)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_case
@both_forms
def test_a_wrong_shape_type_or_device_is_refused(make, options, forms):
    arguments = make(6, 7, **options)
    for x in tensors_in(arguments):
        wrong = [x[None], x.bool(), x.long() if x.is_floating_point() else x.float(), x.to("meta")]
        if x.dim() == 1 or make not in (embedding_bags, pool):  # their tables have any width
            wrong += [x[..., :1], torch.cat([x, x], dim=-1)]
        if x.dim() == 2 and options != {"weighted": False}:  # alone, it may be of any precision
            wrong.append(x.double())
        for each in wrong:
            with forms(), pytest.raises(InputError):
                call(make, replaced(arguments, x, each))


@every_case
@both_forms
def test_an_index_out_of_range_is_refused(make, options, forms):
    arguments = make(6, 7, **options)
    indices = [x for x in tensors_in(arguments) if not x.is_floating_point() and x[0] < YEAR]
    for x in indices:
        for place, value in itertools.product((0, len(x) // 2, -1), (-1, 10**6)):
            wrong = x.clone()
            wrong[place] = value
            with forms(), pytest.raises(InputError):
                call(make, replaced(arguments, x, wrong))


def test_the_first_index_past_the_end_is_refused():
    table, one = torch.ones(3, 2), torch.tensor([1])
    history = JaggedHistory.of(one, 2 * one, 0 * one)
    assert functional.pool(table, history).tolist() == [[2, 2]]
    with pytest.raises(InputError, match="within its 2 events"):
        functional.pool(table[1:], history)
    with pytest.raises(InputError, match="from 0 to 2"):
        functional.embedding_bags([table], [(torch.arange(2), 3 * one, one.float())])
    for size in ("longest", "query_pairs", "candidate_pairs"):
        with pytest.raises(InputError, match="sizes do not match"):
            functional.pool(table, dataclasses.replace(history, **{size: 1}))
