"""Make finished GPU wheels smaller, and prove what was kept.

The public API is the functions `repair`, `split`, `show`, `diff` and `check`, with their reports
and errors. All submodules are private. To read the source, start at `api.py` or `cli/main.py`.
Both call into `commands/`, and `pipeline.py` holds the stages of `repair` and `split`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from wheelslim.errors import (
    InputError,
    MachineError,
    RequirementError,
    SizeError,
    VerificationError,
    WheelslimError,
)

if TYPE_CHECKING:
    from wheelslim.api import check, diff, repair, show, split
    from wheelslim.reports.check import CheckReport
    from wheelslim.reports.diff import DiffReport
    from wheelslim.reports.repair import RepairReport
    from wheelslim.reports.show import ShowReport
    from wheelslim.reports.split import SplitReport

__all__ = [
    "CheckReport",
    "DiffReport",
    "InputError",
    "MachineError",
    "RepairReport",
    "RequirementError",
    "ShowReport",
    "SizeError",
    "SplitReport",
    "VerificationError",
    "WheelslimError",
    "check",
    "diff",
    "repair",
    "show",
    "split",
]

__version__: str


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that the command line and its workers start fast."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in __all__:
        return getattr(import_module("wheelslim.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
