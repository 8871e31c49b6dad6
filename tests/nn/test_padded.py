"""`TimeStream`, on padded tensors."""

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

import deeptimestream as dts
from deeptimestream.nn.stream.stream import DYNAMICS

START, DAY = 1_800_000_000, 86_400
USERS, SLOTS, TARGETS, SIZE = 5, 7, 3, 6


def new_stream(dynamics, **options):
    torch.manual_seed(0)
    sizes = {"profile_size": 4, "count_size": 2 * (dynamics == "jump")}
    span = START, START + 9 * DAY
    return dts.nn.TimeStream(SIZE, dynamics, span=span, max_history=SLOTS, **sizes | options)


def new_batch(stream):
    """Events in no order, with holes, and a first user who has none."""
    torch.manual_seed(1)
    mask = torch.rand(USERS, SLOTS) < 0.7
    mask[0] = False
    return {
        "history": torch.randn(USERS, SLOTS, SIZE),
        "history_time": START + torch.randint(9 * DAY, (USERS, SLOTS)),
        "mask": mask,
        "target": torch.randn(USERS, TARGETS, SIZE),
        "target_time": START + torch.randint(3 * DAY, 9 * DAY, (USERS, TARGETS)),
        "profile": torch.randn(USERS, 4),
    } | ({"counts": torch.rand(USERS, TARGETS, 2)} if stream.count_size else {})


@pytest.fixture(params=DYNAMICS)
def stream(request):
    """Far from its safe start, and with its scale known."""
    stream = new_stream(request.param, fusion="concat")
    for weight in stream.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    stream(**new_batch(stream))
    return stream.eval()


@pytest.fixture
def batch(stream):
    return new_batch(stream)


@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("fusion", ["add", "concat"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_changes_nothing_but_has_gradients(dynamics, fusion, dtype):
    stream = new_stream(dynamics, fusion=fusion)
    batch = new_batch(stream)
    batch |= {name: batch[name].to(dtype) for name in ("history", "target")}
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        history, target, guide_loss = stream(**batch, clicked=torch.ones(USERS, TARGETS))
    assert torch.equal(history, batch["history"]) and torch.equal(target, batch["target"])
    assert 0 < guide_loss < torch.inf
    target.square().sum().backward()
    assert any(w.grad is not None and w.grad.any() for w in stream.stream.dynamics.parameters())


def test_the_place_and_content_of_padding_do_not_matter(stream, batch):
    expected, order = stream(**batch), torch.randperm(SLOTS)
    moved = {name: batch[name][:, order] for name in ("history", "history_time", "mask")}
    moved["history"][~moved["mask"]] = torch.nan
    moved["history_time"] = moved["history_time"].double().masked_fill(~moved["mask"], torch.nan)
    history, target, _ = stream(**batch | moved)
    assert_close(target, expected.target)
    assert_close(history[moved["mask"]], expected.history[:, order][moved["mask"]])
    assert history[~moved["mask"]].isnan().all()


def test_each_target_is_as_if_alone_with_only_earlier_events(stream, batch):
    batch["mask"][1, 0], batch["history_time"][1, 0] = True, batch["target_time"][1, 1]
    together = stream(**batch).target
    assert not torch.allclose(together, batch["target"])
    for user in range(USERS):
        for place in range(TARGETS):
            one = {name: tensor[user, None] for name, tensor in batch.items()}
            one |= {k: one[k][:, place] for k in one.keys() & {"target", "target_time", "counts"}}
            one["mask"] = one["mask"] & (one["history_time"] < one["target_time"])
            assert_close(stream(**one).target[0], together[user, place], atol=1e-4, rtol=1e-4)


def test_targets_may_share_a_time(stream, batch):
    time = batch.pop("target_time")[:, 0]
    each = stream(**batch, target_time=time[:, None].expand(-1, TARGETS))
    assert_close(stream(**batch, target_time=time), each)


@pytest.mark.parametrize("users", [0, USERS])
def test_training_needs_no_history(stream, batch, users):
    batch |= {name: batch[name][:, :0] for name in ("history", "history_time", "mask")}
    history, target, guide_loss = stream.train()(**{k: v[:users] for k, v in batch.items()})
    assert history.shape == (users, 0, SIZE) and target.isfinite().all() and guide_loss == 0


def test_an_own_field_is_trained_and_solved_once_for_all_targets():
    class Field(nn.Linear):
        def forward(self, z, t):
            rows.append(len(z))
            return super().forward(z).tanh() * t.cos()

    rows, field = [], Field(SIZE, SIZE)
    stream = new_stream("neural", f=field)
    before, optimiser = field.weight.clone(), torch.optim.SGD(stream.parameters(), 0.1)
    for _ in range(2):
        stream(**new_batch(stream)).target.square().sum().backward()
        optimiser.step()
    assert set(rows) == {USERS}
    assert not torch.equal(field.weight, before)


@pytest.mark.parametrize("dynamics", ["jump", "simple"])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
def test_it_learns_in_front_of_a_frozen_model_of_any_scale(dynamics, scale):
    """For jump, a click repeats the event of a minute ago. For simple, clicks come late."""
    torch.manual_seed(0)
    history, label = torch.randn(256, 2, 16) * scale, torch.arange(256) % 2
    time = START + DAY * (1 + 7 * label * (dynamics == "simple"))
    events = history, time[:, None] - torch.tensor([9 * DAY, 60]), torch.ones(256, 2)
    stream = dts.nn.TimeStream(16, dynamics, span=(START, START + 9 * DAY))
    optimiser = torch.optim.Adam(stream.parameters(), 0.01)
    for _ in range(80):
        logits = stream(*events, history[torch.arange(256), label], time).target[:, 0] / scale
        loss = binary_cross_entropy_with_logits(logits, label.float())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.2


def test_fitted_counts_may_have_any_offset():
    outputs = []
    for offset in (0, 50):
        stream = new_stream("jump").eval()
        for weight in stream.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        batch = new_batch(stream)
        batch["counts"] += offset
        stream.fit_counts(batch["counts"])
        outputs.append(stream(**batch).target)
    assert_close(*outputs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("history_time", torch.Tensor.float, "128 seconds"),
        ("target_time", lambda time: time * 1000, "Unix seconds"),
        ("mask", torch.t, r"`mask` is \[7, 5\]. Give the shape \[5, 7\]"),
        ("target", lambda target: target[..., 1:], "`target` is"),
        ("profile", lambda _: None, "`profile` is missing"),
    ],
)
def test_bad_tensors_are_refused(name, spoil, message):
    stream = new_stream("jump")
    batch = new_batch(stream)
    with pytest.raises(dts.InputError, match=message):
        stream(**batch | {name: spoil(batch[name])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamics": "ode"}, "no dynamics"),
        ({"fusion": "sum"}, "no fusion"),
        ({"dynamics": "neural"}, "span="),
        ({"f": dts.nn.SigmoidField(SIZE)}, "no `f`"),
        ({"dynamics": "fixed-step", "count_size": 1}, "Only jump"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(dts.InputError, match=message):
        dts.nn.TimeStream(SIZE, **options)
