"""Time the solver against torchdiffeq stepping from event to event, forward and backward.

Usage: python benchmarks/solver.py
"""

import argparse

import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from torchdiffeq import odeint

from deeptimestream.nn.stream.dynamics import SigmoidField
from deeptimestream.nn.stream.solver import Field, solve


def on_one_grid(f: Field, initial: Tensor, time: Tensor) -> Tensor:  # [users, times, D]
    profile = torch.arange(len(time)).repeat_interleave(time.shape[1])
    return solve(f, initial, profile, time.flatten()).unflatten(0, time.shape)


def event_by_event(f: Field, initial: Tensor, time: Tensor) -> Tensor:  # [users, times, D]
    """One RK4 step for each event, with all users in one batch.

    torchdiffeq shares its times across a batch, so each user's gap is rescaled to [0, 1].
    """
    unit, states = torch.tensor([0.0, 1.0]), [initial]
    for gap in time.diff(prepend=torch.zeros(len(time), 1)).split(1, dim=1):
        path = odeint(lambda t, z, gap=gap: gap * f(z, t), states[-1], unit, method="rk4")
        states.append(path[-1])
    return torch.stack(states[1:], dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=128)
    parser.add_argument("--times", type=int, default=101)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each solver")
    options = parser.parse_args()

    torch.manual_seed(0)
    f = SigmoidField(36)
    for weight in f.parameters():
        torch.nn.init.normal_(weight, std=0.5)  # at their initial size, paths are nearly straight
    initial = torch.randn(options.users, 36, requires_grad=True)
    problem = f, initial, torch.rand(options.users, options.times).sort().values

    def seconds(solver: object) -> float:
        timer = Timer(
            "solver(*problem).square().mean().backward()",
            globals={"solver": solver, "problem": problem},
            num_threads=torch.get_num_threads(),
        )
        return timer.blocked_autorange(min_run_time=options.seconds).median

    difference = (on_one_grid(*problem) - event_by_event(*problem)).abs().max().item()
    ours, theirs = seconds(on_one_grid), seconds(event_by_event)
    print(f"{options.users} users × {options.times} times, forward and backward")
    print(f"one grid, interpolated       {ours * 1e3:8.1f} ms")
    print(f"torchdiffeq, event by event  {theirs * 1e3:8.1f} ms")
    print(f"ratio                        {theirs / ours:8.1f}")
    print(f"largest state difference     {difference:8.1e}")


if __name__ == "__main__":
    main()
