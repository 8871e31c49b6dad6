"""Scoring on a GPU that holds the log: only the rows go there, and only their scores come back."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.device.columns import NotResidentError
from deeptimestream.features.device.store import DeviceStore
from deeptimestream.features.store import FeatureStore
from deeptimestream.nn.network import Network
from deeptimestream.ops.devices import has_kernels, kernels_on, passes
from deeptimestream.ops.dispatch import reference_forms
from deeptimestream.ops.functional import trusting
from deeptimestream.sampling import batches
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.device.batches import assemble

BATCH, MOST_PAIRS = 65_536, 4_000_000  # of a row and an event, which bound memory
PROBE_ROWS = 256


def device_store(network: Network, store: FeatureStore, rows: Candidates) -> DeviceStore | None:
    """`store` on the network's GPU, if it fits there and reads some of `rows` as the host does."""
    device = network.device
    if network.custom.names or not has_kernels(device):
        return None

    def upload() -> None:
        with suppress(NotResidentError), torch.inference_mode(False), torch.no_grad():
            found = DeviceStore(store, device)
            _check(network, store, found, rows.take(np.arange(min(PROBE_ROWS, len(rows.user)))))
            store.on_devices[device] = found

    if device not in store.on_devices:
        store.on_devices[device] = None
        passes(upload)
    return store.on_devices[device]


def logits_on_device(network: Network, store: DeviceStore, rows: Candidates) -> Tensor:
    most = min(BATCH, MOST_PAIRS // network.spec.max_history)
    blocks = rows.blocks(range(0, len(rows.user), most), whole_requests=network.spec.slate)
    with kernels_on(store.device), trusting():
        parts = (rows.take(np.arange(block.start, block.stop)) for block in blocks)
        return torch.cat([network(assemble(store, part)).logits for part in parts])


def _check(network: Network, host: FeatureStore, store: DeviceStore, rows: Candidates) -> None:
    was_training, expected = network.training, batches.assemble(host, rows).to(store.device)
    try:
        network.eval()
        with kernels_on(store.device):
            found = assemble(store, rows)
            logits = network(found).logits
        with reference_forms():
            torch.testing.assert_close(logits, network(expected).logits, rtol=1e-2, atol=1e-2)
    finally:
        network.train(was_training)
    # A new stream makes nothing of its counts yet.
    torch.testing.assert_close(found.timing[4:], expected.timing[4:], rtol=1e-2, atol=1e-2)
