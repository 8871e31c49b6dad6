import pytest
from device.stand_in import DEVICE

from deeptimestream.ops.dispatch import reference_forms


@pytest.fixture(autouse=True)
def fixed_capacities():
    """The CPU's own kernels refuse them."""
    with reference_forms():
        yield


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Training and scoring take the GPU's path. On the CPU, the reference stands in for Triton."""
    monkeypatch.setattr("deeptimestream.scoring.scores.BATCH", 16)
    if DEVICE.type == "cpu":
        monkeypatch.setattr("deeptimestream.ops.devices.gpu_kernels", reference_forms)
        for module in "training.steps", "scoring.device":
            monkeypatch.setattr(f"deeptimestream.{module}.has_kernels", lambda device: True)
