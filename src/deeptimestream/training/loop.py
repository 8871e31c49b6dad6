"""Epochs, validation and early stopping."""

import json
import math
import time
import zlib
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.evaluation.choice import deciding_metric, merit
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.evaluation.record import VALID_FIGURES, Epoch, Metrics
from deeptimestream.evaluation.tables import METRIC_NAMES
from deeptimestream.nn.network import Network
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.storage.signals import signals_deferred
from deeptimestream.training.calibration import calibrate
from deeptimestream.training.checkpoints import Identity
from deeptimestream.training.distributed.gradients import GradientPool
from deeptimestream.training.held_out import shared_scorer
from deeptimestream.training.run import RunContext
from deeptimestream.training.state import Position, State
from deeptimestream.training.steps import Steps, steps_for
from deeptimestream.training.trainer import Trainer

_CHECK_EVERY = 256  # rounds between looks at the loss, each of which makes a GPU wait


class Fit(NamedTuple):
    network: Network  # the best on validation
    best_epoch: int
    curve: list[Epoch]
    effort: Metrics


def fit(
    network: Network,
    sampler: BatchSampler,
    valid: HeldOut | None,
    progress: Progress,
    pretrained: bool = False,
    run: RunContext | None = None,
    earlier_epochs: int = 0,
) -> Fit:
    """Train until validation stops improving, or with no validation for all the epochs.

    A `pretrained` network is validated first, and is kept if no epoch beats it. Training goes on
    as if it had had `earlier_epochs` like these.
    """
    run, settings = run or RunContext(), sampler.settings
    run.group.broadcast_weights(network)
    rounds = sampler.rounds(run.group.size)
    first = Position(epoch=0 if pretrained or not settings.epochs else 1)
    trainer = Trainer(
        network, rounds, sampler.batch_size, settings.learning_rate, earlier_epochs * rounds
    )
    state = State(trainer, first)
    if run.checkpoints or run.group.size > 1:
        identity = Identity.of(sampler, run.group, network if pretrained else None)
        run.group.check_same(f"{zlib.crc32(json.dumps(identity).encode()):08x}")
        if run.checkpoints:
            run.checkpoints.begin("more" if valid is None else "train", identity, state)
    resumed_at, position = state.trainer.steps, state.position
    learns = settings.epochs > 0 and not position.finished
    chosen = steps_for(trainer, sampler, run.group) if learns else nullcontext()
    with closing(run.curves), chosen as steps:
        loop = _Loop(state, sampler, rounds, progress, run, GradientPool(run.group, network), steps)
        if resumed_at:
            loop.report(f"Resuming after step {resumed_at:,}.")
        run.curves.begin(position.curve, resumed_at)
        try:
            while not position.finished:
                loop.run_epoch(valid)
        except torch.OutOfMemoryError:
            fix = "Lower --batch-size, or use --device cpu."
            raise InputError(f"The GPU ran out of memory. {fix}") from None
    effort = {
        "samples": position.samples,
        "seconds": position.seconds,
        "epochs": position.epoch - 1,
        "batch_size": sampler.batch_size,
        "resumed_at_step": resumed_at,
    }
    return Fit(state.best or state.trainer.average, position.best_epoch, position.curve, effort)


@dataclass(frozen=True)
class _Loop:
    state: State
    sampler: BatchSampler
    rounds: int  # in an epoch
    progress: Progress
    run: RunContext
    gradients: GradientPool
    steps: Steps | None  # None if there is nothing to learn

    def run_epoch(self, valid: HeldOut | None) -> None:
        position, settings = self.state.position, self.sampler.settings
        loss = self._learn() if position.epoch else None
        metrics = {} if valid is None else self._validate(valid)
        epoch = Epoch(epoch=position.epoch, loss=loss, valid=metrics, seconds=position.seconds)
        position.finished = epoch.epoch >= settings.epochs
        if valid is not None:
            if self._is_best(metrics, [other.valid for other in position.curve]):
                position.best_epoch = epoch.epoch
                self.state.keep_as_best()
            position.finished |= epoch.epoch - position.best_epoch >= settings.patience
        position.epoch, position.rounds, position.loss = epoch.epoch + 1, 0, 0.0
        if valid is not None or loss is not None:
            position.curve.append(epoch)
            self._save()
            self.run.curves.add(epoch.figures(), self.state.trainer.steps)
            self.report(_describe(epoch))

    def report(self, text: str) -> None:
        if not self.progress.disable:
            self.progress.console.print(text, highlight=False)

    def _learn(self) -> float:
        """Take the remaining steps of this epoch, and return its mean loss."""
        position, trainer, group = self.state.position, self.state.trainer, self.run.group
        checkpoints, device = self.run.checkpoints, trainer.network.device
        task = self.progress.add_task(
            f"epoch {position.epoch}", total=self.rounds, completed=position.rounds
        )
        started = time.perf_counter() - position.seconds
        total, seen = torch.tensor(position.loss, device=device), torch.tensor(0, device=device)
        runs, earlier = self.sampler.epoch(position.epoch, group.size), position.epoch - 1
        assert self.steps is not None
        rounds = self.steps.gradients(runs, position.rounds, earlier * self.rounds)

        def sync_position() -> None:
            position.loss = _check_finite(float(total), position.epoch)
            position.samples += int(seen)
            seen.zero_()
            position.seconds = time.perf_counter() - started

        stopping = False
        with signals_deferred(checkpoints is not None) as stops, closing(rounds):
            for loss, samples in rounds:
                loss, samples, stopping = self.gradients.sum(loss, samples, bool(stops))
                if isinstance(samples, Tensor) or samples:  # a GPU is not asked
                    trainer.update()
                total += loss
                seen += samples
                position.rounds += 1
                self.progress.advance(task)
                if position.rounds % _CHECK_EVERY == 0 and position.rounds < self.rounds:
                    sync_position()
                    self.run.curves.add(self._figures_so_far(), trainer.steps)
                if checkpoints and (
                    stopping or (group.is_main and checkpoints.is_due(trainer.steps))
                ):
                    sync_position()
                    self._save()
                if stopping:
                    break
        if stopping:  # on another process's signal, or on one whose handler let us live
            raise KeyboardInterrupt
        trainer.fold_into_average()
        sync_position()
        self.progress.remove_task(task)
        return position.loss / (self.rounds * group.size)

    def _figures_so_far(self) -> dict[str, float | None]:
        position = self.state.position
        return {
            "epoch": round(position.epoch - 1 + position.rounds / self.rounds, 6),
            "seconds": position.seconds,
            "train_loss": position.loss / (position.rounds * self.run.group.size),
        }

    def _validate(self, valid: HeldOut) -> Metrics:
        network = self.state.trainer.average
        score = shared_scorer(network, self.sampler.feature_store, self.run.group)
        # The mean score wanders between epochs, which must not decide their log loss.
        calibrates = valid.dataset.label is not None and self.state.position.epoch > 0
        if calibrates:
            network.calibration.shift.zero_()
        try:
            scores = valid.scores(score)
        except FloatingPointError:
            raise _diverged(self.state.position.epoch) from None
        scores = calibrate(network, valid, scores) if calibrates else scores
        return valid.evaluate(network, score, quick=True, scores=scores)[0]

    def _is_best(self, metrics: Metrics, earlier: list[Metrics]) -> bool:
        labelled = self.sampler.dataset.label is not None
        name = deciding_metric(self.sampler.settings, labelled, [metrics, *earlier])

        def standing(each: Metrics) -> tuple[float, float]:
            return merit(each, name), merit(each, "log_loss")  # ranks tie where a task is easy

        return all(standing(metrics) > standing(other) for other in earlier)

    def _save(self) -> None:
        if self.run.checkpoints:
            self.run.checkpoints.save(self.state)


def _check_finite(value: float, epoch: int) -> float:
    if not math.isfinite(value):
        raise _diverged(epoch)
    return value


def _diverged(epoch: int) -> InputError:
    return InputError(
        f"The loss stopped being finite in epoch {epoch}. "
        "Lower --learning-rate, --embedding-rate or --guide-weight."
    )


def _describe(epoch: Epoch) -> str:
    names = ("loss", "valid GAUC", *(METRIC_NAMES[name] for name in VALID_FIGURES[1:]))
    figures = zip(names, [epoch.loss, *map(epoch.valid.get, VALID_FIGURES)], strict=True)
    shown = (f"{name} {value:.4f}" for name, value in figures if value is not None)
    return f"epoch {epoch.epoch:>2}  " + "  ".join(shown)
