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
