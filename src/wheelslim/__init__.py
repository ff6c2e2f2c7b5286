"""Make finished GPU wheels smaller, and prove what was kept."""

from wheelslim.api import check, diff, repair, show, split
from wheelslim.errors import (
    InputError,
    MachineError,
    RequirementError,
    SizeError,
    VerificationError,
    WheelslimError,
)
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


def __getattr__(name: str) -> str:
    """`__version__` is looked up when it is asked for, since that takes longer than the import."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return version(__name__)
