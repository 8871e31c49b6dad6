"""Keeping the processes of one machine out of each other's way on Linux."""

import os
import sys

import torch


def pin_to_cores(place: int, processes: int) -> None:
    """If the processes' threads just fill the cores, hold this one to its share of them."""
    if sys.platform == "linux":
        cores, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
        if len(cores) == processes * threads:
            os.sched_setaffinity(0, cores[place * threads : (place + 1) * threads])
