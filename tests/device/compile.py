"""Takes training steps on the meta device, and compiles each kernel for a GPU that is not there.

A meta tensor has no values, and does not mix with the CPU's. So a step that runs here neither
waits for a GPU nor copies to it. Usage: python -m device.compile CAPABILITY SHARED_BYTES
"""

import sys
from contextlib import nullcontext

import torch
import triton
from device.stand_in import model_of, sampler_of
from tiny import random_model, world
from triton.backends.compiler import GPUTarget

from deeptimestream.features.device.store import DeviceStore
from deeptimestream.ops.dispatch import gpu_kernels
from deeptimestream.sampling.device.batches import Capacity
from deeptimestream.sampling.device.sampler import DeviceSampler
from deeptimestream.training.trainer import Trainer

META = torch.device("meta")
capability, shared_bytes = map(int, sys.argv[1:])
compiled = {}


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        assert all(x.is_meta and x.is_contiguous() for x in arguments if torch.is_tensor(x))
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        compiled[binary.hash] = f"{kernel.fn.__module__}.{kernel.__name__}", binary

    return launch


def step_on_meta(model, pairs_a_query):
    host = sampler_of(model, batch_size=1000)
    DeviceSampler._measured_capacity = lambda self: Capacity(
        999, pairs := self._queries * pairs_a_query, pairs * self._width
    )
    trainer = Trainer(model.network, 1, 1)
    trainer.network.to(META)
    with gpu_kernels():
        step, _ = DeviceSampler(host, DeviceStore(host.feature_store, META)).step()
        trainer.backward(step)
        trainer.sparse.step()
        with torch.no_grad():
            trainer.network(step.batch)


torch.autocast = lambda *_, **__: nullcontext()  # which the meta device lacks
triton.runtime.driver.set_active(Driver())
triton.JITFunction.__getitem__ = compile_only
clicks = random_model(world().log, base="din", embedding_size=36)  # as wide as by default
step_on_meta(clicks, 100)
step_on_meta(random_model(world(rich=True).log, base="dien", embedding_size=18), 8)
step_on_meta(random_model(world().log, base="dien", embedding_size=64), 100)  # the widest
step_on_meta(model_of("late_clicks", embedding_size=18), 8)
for name, binary in compiled.values():
    print(name, binary.metadata.shared)
    assert binary.metadata.shared <= shared_bytes, name
