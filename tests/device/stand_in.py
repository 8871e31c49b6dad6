"""The GPU if there is one, and else the CPU, which runs the same code on tensors of its own."""

from functools import cache

import torch
from marks.logs import KINDS, world_of
from tiny import random_model, world

from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
PLAIN = {
    "clicks": (False, {}),
    "delayed": (False, {"feedback_delay": "1d"}),
    "paper": (False, {"protocol": "paper"}),
    "concurrent": (False, {"negatives": "concurrent"}),
    "fixed-step": (True, {"dynamics": "fixed-step"}),
    "crosses": (True, {"counts": "tags,city+device,user+price,item+device", "fields": "separate"}),
}
LOGS = [*PLAIN, *KINDS]


@cache
def model_of(name, **settings):
    if name in KINDS:
        made = world_of(name)
        return random_model(made.read(made.old), **made.settings | settings)
    rich, own = PLAIN[name]
    return random_model(world(rich).log, **own | settings)


def sampler_of(model, **settings):
    settings = model.settings.model_copy(update={"batch_size": 160} | settings)
    dataset = Dataset(model.log, settings)
    return BatchSampler(dataset, settings, model.spec, dataset.events(TRAIN))
