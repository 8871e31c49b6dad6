"""Forked processes that take orders through pipes, and the memory that they share. Linux only."""

import gc
import math
import mmap
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from deeptimestream.storage.arrays import Array


def shared_zeros(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """For processes that are forked later. It is not in /dev/shm, which containers keep small."""
    size = math.prod(shape)
    memory = mmap.mmap(-1, max(size * np.dtype(dtype).itemsize, 1))
    return np.frombuffer(memory, dtype, size).reshape(shape)


class Forks:
    """Each child runs `serve(its number, its pipe)`, and ends when the parent does."""

    def __init__(self, count: int, serve: Callable[[int, Connection], None]) -> None:
        self._pipes: list[Connection] = []
        self._children: list[int] = []
        try:
            for number in range(count):
                self._start(number, serve)
        except BaseException:
            self.close()
            raise

    def send(self, messages: Sequence[object]) -> None:
        """One for each child."""
        for pipe, message in zip(self._pipes, messages, strict=True):
            with suppress(ConnectionError):  # `receive` tells why it has ended
                pipe.send(message)

    def receive(self) -> list[Any]:
        """Each child's answer. An error in a child is raised here."""
        answers = []
        for pipe in self._pipes:
            try:
                answers.append(pipe.recv())
            except (EOFError, ConnectionError):
                raise ChildProcessError(
                    "A worker process was lost, perhaps for lack of memory. Lower --threads."
                ) from None
            if isinstance(answers[-1], BaseException):
                raise answers[-1]
        return answers

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for child in self._children:
            with suppress(ProcessLookupError, ChildProcessError):  # the program reaps its own
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

    def _start(self, number: int, serve: Callable[[int, Connection], None]) -> None:
        ours, theirs = Pipe()
        self._pipes.append(ours)
        # Python warns of other threads' locks. `ops.cpu` sees to those that a child needs.
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if child := os.fork():
                self._children.append(child)
            else:
                self._as_child(number, serve, theirs)

    def _as_child(
        self, number: int, serve: Callable[[int, Connection], None], pipe: Connection
    ) -> NoReturn:
        try:
            for stop in signal.SIGINT, signal.SIGTERM:  # the parent first saves a checkpoint
                signal.signal(stop, signal.SIG_IGN)
            for other in self._pipes:
                other.close()
            gc.freeze()  # a collection would copy the parent's pages, and finalise its objects
            serve(number, pipe)
        except BaseException as error:
            pipe.send(error)
        finally:
            os._exit(0)
