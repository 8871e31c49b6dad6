"""How long our transformer and RecTools' SASRec train until they reach the latter's best NDCG@10.

Usage: PYTHONPATH=.venv/rectools python benchmarks/race.py yoochoose --data DIR
See race-requirements.txt for that folder.

Both learn from the same events, and are judged after each epoch on the same validation clicks,
against the whole catalogue. Only training is timed: ours includes sampling and counts. SASRec has
a full softmax, and hides a user's own items if that helps it.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

import numpy as np
import pandas as pd
import rectools.dataset
import sasrec
import torch
from logs import LOGS, add_log_arguments
from pytorch_lightning import Trainer as LightningTrainer
from rectools.models import SASRecModel

from deeptimestream import Settings
from deeptimestream.evaluation.catalogue import CatalogueRanking
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN, VALID
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.start import new_network, spec_for
from deeptimestream.training.steps import steps_for
from deeptimestream.training.trainer import Trainer

Curve = Iterator[tuple[float, float]]  # after each epoch, the seconds so far and NDCG@10


def theirs(dataset: Dataset, valid: CatalogueRanking, options: argparse.Namespace) -> Curve:
    training = dataset.part == TRAIN
    columns = {"user_id": dataset.user, "item_id": dataset.item, "datetime": dataset.time}
    table = pd.DataFrame({name: column[training] for name, column in columns.items()})
    table = table.assign(datetime=pd.to_datetime(table.datetime, unit="us"), weight=1.0)
    data, length = rectools.dataset.Dataset.construct(table), options.length
    torch.manual_seed(0)
    model = SASRecModel(
        n_blocks=sasrec.LAYERS,
        n_heads=sasrec.HEADS,
        n_factors=sasrec.SIZE,
        session_max_len=length,
        lr=sasrec.LEARNING_RATE,
        get_trainer_func=quiet_trainer,
    )

    def next_item(histories: Array, mask: Array) -> torch.Tensor:
        known, network = model.data_preparator.item_id_map.to_internal, model.torch_model.eval()
        code = known.reindex(range(len(dataset.log.item_ids)), fill_value=0).to_numpy(np.int64)
        place = mask.sum(1)[:, None] - length + np.arange(length)  # it pads on the left
        sessions = np.take_along_axis(code[histories], place.clip(0), 1) * (place >= 0)
        items = network.item_model.get_all_embeddings()
        return network.encode_sessions({"x": torch.tensor(sessions)}, items)[:, -1] @ items[code].T

    seconds = 0.0
    while True:
        started = time.perf_counter()
        model.fit_partial(data, options.check_every, options.check_every)
        seconds += time.perf_counter() - started
        scorers = (sasrec.scorer(next_item, dataset, hide) for hide in (False, True))
        yield seconds, max(valid.metrics(score)["ndcg_at_10"] for score in scorers)


def quiet_trainer() -> LightningTrainer:
    features = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    return LightningTrainer(accelerator="cpu", **dict.fromkeys(features, False))


def ours(dataset: Dataset, valid: CatalogueRanking, dynamics: str) -> Curve:
    settings = Settings(base="transformer", dynamics=dynamics)
    sampler = BatchSampler(dataset, settings, spec_for(dataset, settings), dataset.events(TRAIN))
    network, sample = new_network(sampler), sampler.sample()
    network.fit_whitening(sample.batch)
    Trainer(new_network(sampler), sampler.steps, sampler.batch_size).step(sample)  # compiles
    trainer, seconds = Trainer(network, sampler.steps, sampler.batch_size), 0.0
    with steps_for(trainer, sampler, ProcessGroup()) as steps:
        for epoch in count():
            started = time.perf_counter()
            for _ in steps.gradients(sampler.epoch(epoch + 1), 0, epoch * sampler.steps):
                trainer.update()
            trainer.fold_into_average()
            seconds += time.perf_counter() - started
            score = partial(score_rows, trainer.average, sampler.feature_store)
            yield seconds, valid.metrics(score)["ndcg_at_10"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_log_arguments(parser, "yoochoose")
    parser.add_argument("--length", type=int, default=sasrec.LENGTH, help="of SASRec's histories")
    parser.add_argument("--check-every", type=int, default=1, help="epochs of SASRec")
    parser.add_argument("--epochs", type=int, default=8, help="the most that ours gets")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dataset = LOGS[options.log].dataset(options.data)
    valid, curve = HeldOut.of_part(dataset, VALID).rankings[0], []
    for point in theirs(dataset, valid, options):
        curve.append(point)
        print("SASRec: {:.1f} s, {:.4f}".format(*point), flush=True)
        if len(curve) - 1 - np.argmax([ndcg for _, ndcg in curve]) >= sasrec.PATIENCE:
            break
    their_seconds, goal = max(curve, key=lambda point: point[1])
    for dynamics in "jump", "none":
        for seconds, ndcg in islice(ours(dataset, valid, dynamics), options.epochs):
            print(f"Ours, {dynamics}: {seconds:.1f} s, {ndcg:.4f}", flush=True)
            if ndcg >= goal:
                print(f"  reaches {goal:.4f} {their_seconds / seconds:.1f} times as soon")
                break


if __name__ == "__main__":
    main()
