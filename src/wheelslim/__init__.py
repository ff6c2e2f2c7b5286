"""Make finished GPU wheels smaller, and prove what was kept."""

from wheelslim.api import check, diff, repair, show, split
from wheelslim.core.report import RepairReport
from wheelslim.errors import (
    InputError,
    MachineError,
    RequirementError,
    SizeError,
    VerificationError,
    WheelslimError,
)
from wheelslim.operations.check import CheckReport
from wheelslim.operations.diff import DiffReport
from wheelslim.operations.show import ShowReport
from wheelslim.operations.split import SplitReport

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
