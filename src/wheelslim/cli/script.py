"""The console script: the process around a command line, with its signals and streams."""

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

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Stopped(BaseException):
    pass


def _stop(number: int, frame: FrameType | None) -> None:
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_IGN)  # let the clean-up finish
    raise _Stopped(number)


def _open_closed_streams() -> None:
    """Point closed standard streams nowhere, or files that are opened later take their numbers."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115


def run() -> NoReturn:
    """The console script."""
    # Imports and inventories make many objects that stay, and hardly any cycles.
    gc.set_threshold(20_000, 50)
    # numpy only searches here, and the threads of its linear algebra would spin as it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _open_closed_streams()
    for stop in _STOPS:
        under_nohup = stop.name == "SIGHUP" and signal.getsignal(stop) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(stop, _stop)
    try:
        status = main()
        gc.freeze()  # or the interpreter would search them all for cycles on its way out
        sys.exit(status)
    except _Stopped as stopped:
        with suppress(OSError):  # after a hang-up there is no terminal to tell
            emit(["wheelslim: stopped"], sys.stderr)
        os._exit(128 + stopped.args[0])  # without waiting for a worker that is inside a codec
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        with suppress(OSError):
            emit([f"wheelslim: error: {error.strerror or error}"], sys.stderr)
        os._exit(MachineError.exit_code)
