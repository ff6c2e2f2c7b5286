"""Make finished GPU wheels smaller, and prove what was kept."""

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
    """Load a name when it is asked for. The command line and its workers need none of them."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in __all__:
        return getattr(import_module("wheelslim.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
