"""`TimeStream` in front of a trained Torch-RecHub DIN, whose code and weights stay as they are.

pip install torch-rechub
python examples/wrap_din.py
"""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models.ranking import DIN

import deeptimestream as dts

ITEMS, TOPICS, SIZE, HISTORY = 100, 4, 8, 30


class TimedDIN(nn.Module):
    """Hands the DIN enhanced embeddings where it asks for its own."""

    def __init__(self, din):
        super().__init__()
        self.din = din
        self.stream = dts.nn.TimeStream(size=2 * SIZE)

    def forward(self, x):
        din = self.din
        history = din.embedding(x, din.history_features).transpose(1, 2)  # [rows, slots, 2, SIZE]
        target = din.embedding(x, din.target_features)  # [rows, 2, SIZE]
        timed = self.stream(
            history.flatten(2), x["past_time"], x["past_item"] > 0, target.flatten(1), x["time"]
        )

        def substitute(_, arguments, embedded):
            if arguments[1] is din.history_features:
                return timed.history.view_as(history).transpose(1, 2)
            return timed.target.view_as(target) if arguments[1] is din.target_features else embedded

        with din.embedding.register_forward_hook(substitute):
            return din(x)


def new_din():
    options = {"padding_idx": 0, "initializer": RandomNormal(0, 0.01)}
    sizes = {"item": ITEMS + 1, "topic": TOPICS + 1}
    target = [SparseFeature(name, size, SIZE, **options) for name, size in sizes.items()]
    history = [
        SequenceFeature(f"past_{name}", size, SIZE, "concat", shared_with=name, **options)
        for name, size in sizes.items()
    ]
    side = [SparseFeature("constant", 1, SIZE)]  # it needs one
    return DIN(side, history, target, {"dims": [32, 16]}, {"dims": [16], "activation": "relu"})


def simulated_rows():
    """Each click and one random item, with the user's earlier clicks. Oldest first."""
    log = dts.simulate(users=200, items=ITEMS, categories=TOPICS, events=10_000, trends=0).log
    order = np.lexsort([log.time, log.user])
    user, item, time = log.user[order], log.item[order] + 1, log.time[order] // 1_000_000
    topic = np.append(0, np.unique(log.item_attributes["category"], return_inverse=True)[1] + 1)
    click = np.argsort(time).repeat(2)
    label = np.arange(len(click)) % 2
    target = np.where(
        label, item[click], np.random.default_rng(0).integers(ITEMS, size=len(click)) + 1
    )
    past = click[:, None] - np.arange(HISTORY, 0, -1)
    real = (user[past] == user[click, None]) & (time[past] < time[click, None])
    past_item = item[past] * real
    rows = {"item": target, "topic": topic[target], "time": time[click], "label": label}
    rows |= {"past_item": past_item, "past_topic": topic[past_item], "past_time": time[past]}
    return {name: torch.tensor(column) for name, column in (rows | {"constant": 0 * label}).items()}


def take(rows, index):
    return {name: column[index] for name, column in rows.items()}


def fit(model, parameters, rows, epochs=3):
    optimiser = torch.optim.Adam(parameters, lr=0.005)
    for _ in range(epochs):
        for index in torch.randperm(len(rows["label"])).split(256):
            batch = take(rows, index)
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy(model(batch), batch["label"].float()).backward()
            optimiser.step()


@torch.no_grad()
def scores(model, rows):
    return model.eval()(rows)


def main():
    torch.manual_seed(0)
    rows = simulated_rows()
    train, test = take(rows, slice(16_000)), take(rows, slice(16_000, None))

    din = new_din()
    fit(din, din.parameters(), train)
    timed = TimedDIN(din.requires_grad_(False))
    results = {"DIN": scores(din, test), "wrapped": scores(timed, test)}

    timed.stream.train()  # the DIN stays frozen, batch norms included
    fit(timed, timed.stream.parameters(), train)
    results |= {"fine-tuned": scores(timed, test), "DIN afterwards": scores(din, test)}

    print("AUC on the newest fifth of a simulated log")
    for name, score in results.items():
        print(f"{name:16}{roc_auc_score(test['label'], score):.4f}")
    return test["label"], results


if __name__ == "__main__":
    main()
