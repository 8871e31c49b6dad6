"""Epochs, validation and early stopping."""

import copy
import math
import time
from dataclasses import dataclass, field

import torch
from rich.progress import Progress

from deeptimestream.data.dataset import Samples
from deeptimestream.errors import InputError
from deeptimestream.evaluation.metrics import summarise
from deeptimestream.network import Network
from deeptimestream.prefetch import prefetch
from deeptimestream.record import Epoch
from deeptimestream.scoring import score_rows
from deeptimestream.training.plan import Plan
from deeptimestream.training.trainer import Trainer

_CHECK_EVERY = 256  # steps between looks at the loss, each of which makes a GPU wait


@dataclass
class Fit:
    network: Network  # the best so far
    best_epoch: int = 0
    curve: list[Epoch] = field(default_factory=list)
    samples: int = 0
    seconds: float = 0.0


def fit(
    network: Network,
    plan: Plan,
    valid: Samples | None,
    progress: Progress,
    pretrained: bool = False,
) -> Fit:
    """Train until validation stops improving, or with no validation for all the epochs.

    A `pretrained` network is itself a contender, so training cannot leave it worse.
    """
    settings = plan.settings
    trainer = Trainer(network, plan.steps)
    result, best = Fit(trainer.average), -math.inf
    for epoch in range(0 if pretrained or not settings.epochs else 1, settings.epochs + 1):
        loss = _run_epoch(trainer, plan, epoch, result, progress) if epoch else None
        if valid is None:
            continue
        scores = score_rows(trainer.average, plan.feed, valid.rows)
        _check_finite(float(scores.sum()), epoch)
        metrics = summarise(valid.rows.user, valid.label, scores)
        result.curve.append(Epoch(epoch=epoch, loss=loss, valid=metrics, seconds=result.seconds))
        if not progress.disable:
            progress.console.print(_describe(result.curve[-1]), highlight=False)
        # On impressions, GAUC compares rows from different moments, and so punishes a model for
        # following a user's click rate. With sampled negatives, only the order means anything.
        merit = -metrics["log_loss"] if plan.dataset.label is not None else metrics["auc"]  # type: ignore[operator]
        if merit > best:  # type: ignore[operator]
            result.network, result.best_epoch, best = copy.deepcopy(trainer.average), epoch, merit  # type: ignore[assignment]
        elif epoch - result.best_epoch >= settings.patience:
            break
    return result


def _run_epoch(trainer: Trainer, plan: Plan, epoch: int, result: Fit, progress: Progress) -> float:
    device = trainer.network.device
    task = progress.add_task(f"epoch {epoch}", total=plan.steps)
    total, started = torch.zeros((), device=device), time.perf_counter()
    jobs = enumerate(plan.epoch(epoch), start=(epoch - 1) * plan.steps)
    for step in prefetch(lambda job: plan.step(job[1], job[0]), jobs, device):
        if len(step.label):
            total += trainer.step(step)
            result.samples += len(step.label)
        if trainer.steps % _CHECK_EVERY == 0:
            _check_finite(float(total), epoch)
        progress.advance(task)
    trainer.fold_into_average()
    loss = _check_finite(float(total) / plan.steps, epoch)
    result.seconds += time.perf_counter() - started
    progress.remove_task(task)
    return loss


def _check_finite(value: float, epoch: int) -> float:
    if not math.isfinite(value):
        raise InputError(
            f"The loss stopped being finite in epoch {epoch}. "
            "Lower --learning-rate, --embedding-rate or --guide-weight."
        )
    return value


def _describe(epoch: Epoch) -> str:
    figures = {"train loss": epoch.loss} | {
        f"valid {name}": epoch.valid[name] for name in ("gauc", "auc", "log_loss")
    }
    shown = (f"{name} {value:.4f}" for name, value in figures.items() if value is not None)
    return f"epoch {epoch.epoch:>2}  " + "  ".join(shown)
