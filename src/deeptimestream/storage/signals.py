"""Ctrl-C and SIGTERM, handled so that neither leaves work half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM runs the block's clean-up, as Ctrl-C does, before it ends the process.

    A program's own handler is left alone.
    """
    if not _on_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    caught: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        if not caught:  # a second one would cut the clean-up short
            caught.append(number)
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if caught:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def signals_deferred(active: bool = True) -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM until the block ends. The list fills when one has come."""
    caught: list[int] = []
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if active and _on_main_thread()
        if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        restore()  # a second one does not wait

    for number in handlers:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
