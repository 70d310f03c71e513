"""Ending a command: signals unwind the stack so that clean-up runs, and errors are one message."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NoReturn

from mdtrt._error import Error

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signalled(BaseException):
    """Like KeyboardInterrupt, for any of SIGNALS."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def run_command(name: str, command: Callable[[], int | None]) -> NoReturn:
    """Exits with the command's status, with 1 after an error, or with 128 plus a signal."""
    try:
        with _unwinding(SIGNALS):
            status = command()
            if sys.stdout is not None:
                sys.stdout.flush()
    except Signalled as signalled:
        sys.exit(128 + signalled.number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Exit flushes it again.
        sys.exit(128 + signal.SIGPIPE)
    except (Error, OSError) as error:
        sys.exit(f"{name}: error: {error}")
    except MemoryError:
        sys.exit(f"{name}: error: out of memory")
    sys.exit(status)


@contextlib.contextmanager
def unwind_before_dying() -> Iterator[None]:
    """In someone else's program: a signal that would kill it does so after the block's clean-up."""
    fatal = [it for it in SIGNALS if signal.getsignal(it) == signal.SIG_DFL]
    try:
        with _unwinding(fatal):
            yield
    except Signalled as signalled:
        if signalled.number in fatal:
            signal.raise_signal(signalled.number)
        raise


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds signals back until the end of a short block that must not stop halfway."""
    held: list[int] = []
    try:
        with _handling(SIGNALS, lambda number, _: held.append(number)):
            yield
    finally:
        for number in held:
            signal.raise_signal(number)


def _unwinding(numbers: Iterable[int]) -> contextlib.AbstractContextManager[None]:
    seen: list[int] = []

    def unwind(number: int, _: FrameType | None) -> None:
        seen.append(number)
        if len(seen) == 1:  # A second signal must not cut the clean-up short.
            raise Signalled(number)

    return _handling(numbers, unwind)


@contextlib.contextmanager
def _handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        # Python runs handlers on the main thread only, and cannot put back one that C installed.
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # A signal that is ignored stays so, as `nohup` expects.
                if (previous := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    restore.callback(signal.signal, number, previous)
                    signal.signal(number, handler)
        yield


def run_as_process(main: Callable[[], object]) -> None:
    """Runs `main`, and ends the process at once if a signal ended that.

    All is cleaned up by then, but a builder's thread may still run, and would crash a normal exit.
    """
    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, int) and ending.code - 128 in SIGNALS:
            os._exit(ending.code)
        raise
