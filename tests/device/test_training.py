"""Training and scoring by the GPU's path, from end to end."""

import numpy as np
import pytest
import torch
from device.stand_in import DEVICE, model_of, sampler_of
from marks.logs import KINDS, world_of
from tiny import chains, clubs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import deeptimestream as dts
from deeptimestream.errors import SlowPathWarning
from deeptimestream.features.device.store import DeviceStore
from deeptimestream.ops.devices import find_device
from deeptimestream.ops.functional import trusting
from deeptimestream.sampling.device.sampler import DeviceSampler
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.steps import HostSteps, steps_for
from deeptimestream.training.steps.agreement import check_kernels
from deeptimestream.training.steps.device import DeviceSteps
from deeptimestream.training.trainer import Trainer

RUN = {"device": str(DEVICE), "progress": False, "threads": 1, "base": "dnn"}


@pytest.fixture
def epochs_on_device(as_on_a_gpu, monkeypatch):
    taken, gradients = [], DeviceSteps.gradients
    monkeypatch.setattr(DeviceSteps, "gradients", lambda *a: taken.append(a) or gradients(*a))
    return taken


@pytest.mark.parametrize(
    ("log", "metric", "least"), [(clubs, "gauc", 0.75), (lambda: chains().log, "ndcg_at_10", 0.7)]
)
def test_it_finds_planted_signals(log, metric, least, epochs_on_device):
    model = dts.train(log(), epochs=2, batch_size=400, refit=False, **RUN)
    assert len(epochs_on_device) == 2
    assert model.metrics["test"][metric] > least


@pytest.mark.parametrize("kind", KINDS)
def test_its_model_scores_the_same_from_the_host(kind, epochs_on_device, tmp_path, monkeypatch):
    made = world_of(kind)
    model = dts.train(made.read(made.old), epochs=1, batch_size=256, **RUN | made.settings)
    assert len(epochs_on_device) == 3  # and two to refit
    rows = [made.candidate(row) for row in made.new[:200]]
    found = made.predict(None, rows, model)
    model.save(tmp_path / "model")
    monkeypatch.undo()
    np.testing.assert_allclose(
        made.predict(None, rows, dts.load(tmp_path / "model")), found, atol=1e-4
    )


def test_kernels_that_are_wrong_on_this_machine_are_not_used(epochs_on_device, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("deeptimestream.training.steps.check_kernels", fail)
    monkeypatch.setattr("deeptimestream.scoring.device.assemble", fail)
    with pytest.warns(SlowPathWarning, match="C compiler"):
        model = dts.train(clubs(), epochs=2, refit=False, **RUN)
    assert not epochs_on_device
    assert model.metrics["test"]["gauc"] > 0.7


@pytest.mark.parametrize("base", ["din", "dien"])
def test_the_check_passes_the_kernels_and_finds_a_wrong_one(base, monkeypatch):
    backend = pytest.importorskip("deeptimestream.ops.cuda.backend")
    monkeypatch.setattr("deeptimestream.training.steps.agreement._RUNS", 2)
    sampler = sampler_of(model := model_of.__wrapped__("clicks", base=base), batch_size=5)
    check_kernels(model.network.to(DEVICE), sampler)
    pool = backend.pool
    monkeypatch.setattr(backend, "pool", lambda *arguments: -pool(*arguments))
    with pytest.raises(ArithmeticError, match="off by"):
        check_kernels(model.network, sampler)


class Recording(TorchDispatchMode):
    """What a CUDA graph keeps of each operation: all but the values in its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append(
            str((operation, tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs))))
        )
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["clicks", "ads"])
def test_every_step_is_the_same_operations_and_reads_nothing_back(name, monkeypatch):
    sums = {  # the references of these have loops that the kernels have not
        "counter_sums": lambda counter, low, *_: counter.table[:1].expand(len(low), -1),
        "pair_sums": lambda _, tables, *rows: tables.rates.expand(len(rows[-1]), -1).abs(),
    }
    for each in sums:
        monkeypatch.setattr(f"deeptimestream.ops.reference.lookups.{each}", sums[each])
    host = sampler_of(model := model_of.__wrapped__(name))
    sampler = DeviceSampler(host, DeviceStore(host.feature_store, DEVICE))
    trainer, recorded = Trainer(model.network.to(DEVICE), 1, 1), []
    for number in range(3):
        sampler.choose(number, number)
        trainer.network.zero_grad()
        with Recording() as recording:
            step = sampler.step()[0]
            with trusting():
                trainer.backward(step)
        recorded.append(recording.calls)
    assert recorded[1] == recorded[2]
    for waits in "_local_scalar_dense", "nonzero", "lift_fresh":  # the last copies from the host
        assert not [call for call in recorded[2] if waits in call]


def test_one_rank_through_every_collective_learns_what_one_process_does(
    epochs_on_device, monkeypatch
):
    """On a GPU this is NCCL, beside the CUDA graph."""

    def losses():
        model = dts.train(clubs(), epochs=2, batch_size=800, refit=False, item_pairs=False, **RUN)
        return [epoch.loss for epoch in model.record.curve]

    alone, backend = losses(), "nccl" if DEVICE.type == "cuda" else "gloo"
    monkeypatch.setattr(ProcessGroup, "is_alone", False)
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert losses() == pytest.approx(alone, rel=1e-2)
    finally:
        torch.distributed.destroy_process_group()
    assert len(epochs_on_device) == 4


def test_a_process_whose_kernels_are_off_still_takes_part_in_the_choice(monkeypatch):
    """Or the other processes' votes would be summed with its gradients."""
    votes, sampler = [], sampler_of(model := model_of.__wrapped__("clicks"))
    monkeypatch.setattr(ProcessGroup, "sum", lambda _, own: votes.append(own.tolist()) or own + 1)
    with steps_for(Trainer(model.network, 1, 1), sampler, ProcessGroup(size=2)) as steps:
        assert isinstance(steps, HostSteps)
    assert votes == [[0]]


def test_auto_leaves_a_gpu_alone_that_pytorch_cannot_run_on(monkeypatch):
    def too_old(*arguments, **options):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    with pytest.warns(SlowPathWarning, match="no kernel image"):
        assert find_device("auto").type == "cpu"
