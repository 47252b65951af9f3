"""Lets the signals that stop a program end it in good order."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

#: What `docker stop`, systemd, `timeout` and a closed terminal send. Windows has no SIGHUP.
_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """A signal that is treated as Ctrl-C."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def exit_code_for(interruption: KeyboardInterrupt) -> int:
    """Return the code that a shell gives a program that this signal has ended."""
    return 128 + (interruption.number if isinstance(interruption, Terminated) else signal.SIGINT)


@contextlib.contextmanager
def terminating_as_ctrl_c() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `Terminated` inside the block, unless handled or ignored, as under `nohup`."""

    def terminate(number: int, _: Any) -> None:
        raise Terminated(number)

    with _handling([number for number in _TERMINATING if signal.getsignal(number) == signal.SIG_DFL], terminate):
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and its like until the end, for steps that are short and must not be left half done."""
    numbers = [number for number in (signal.SIGINT, *_TERMINATING) if callable(signal.getsignal(number))]
    held: list[int] = []
    with _handling(numbers, lambda number, _: held.append(number)):
        yield
    if held:
        signal.raise_signal(held[0])


@contextlib.contextmanager
def _handling(numbers: list[Any], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other gets signals, or may set handlers
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
