"""The entry point of the `wheelslim` program. It sets up signals and streams, and calls `main`."""

from __future__ import annotations

import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from wheelslim.cli.main import main
from wheelslim.cli.terminal import emit
from wheelslim.errors import MachineError

# Windows has no SIGHUP, so the signals are looked up by name.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_SIGNAL_STATUS_BASE = 128  # shells report a death by signal N as the status 128 + N
_SIGPIPE = 13


class _Stopped(BaseException):
    """Raised when a signal asks the program to stop.

    Unlike a plain exit on the signal, an exception lets the program remove its temporary files.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def _stop(signal_number: int, frame: FrameType | None) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)  # let the clean-up finish
    raise _Stopped(signal_number)


def _install_signal_handlers() -> None:
    for stop_signal in _STOP_SIGNALS:
        is_ignored = signal.getsignal(stop_signal) == signal.SIG_IGN
        under_nohup = stop_signal.name == "SIGHUP" and is_ignored
        if not under_nohup:
            signal.signal(stop_signal, _stop)


def _open_closed_streams() -> None:
    """Open the null device in place of any standard stream that is closed.

    Otherwise the next file to be opened would get that stream's file descriptor.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115


def run() -> NoReturn:
    """Run the command line in `sys.argv`, and exit the process with its status."""
    # Collect garbage seldom: wheelslim makes many long-lived objects, and hardly any cycles.
    gc.set_threshold(20_000, 50)
    # NumPy is used only for searching, so OpenBLAS need not start its busy-waiting threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _open_closed_streams()
    _install_signal_handlers()
    try:
        status = main()
        gc.freeze()  # skips a slow search of all objects for cycles when the interpreter exits
        sys.exit(status)
    except _Stopped as stopped:
        with suppress(OSError):  # after SIGHUP, the terminal is gone
            emit(["wheelslim: stopped"], sys.stderr)
        # Unlike sys.exit, this does not wait for a thread that is still compressing.
        os._exit(_SIGNAL_STATUS_BASE + stopped.signal_number)
    except BrokenPipeError:
        os._exit(_SIGNAL_STATUS_BASE + _SIGPIPE)
    except OSError as error:
        with suppress(OSError):
            emit([f"wheelslim: error: {error.strerror or error}"], sys.stderr)
        os._exit(MachineError.exit_code)
