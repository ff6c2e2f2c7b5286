"""Why a member is not edited."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Cause(Enum):
    """The kinds of reason, which refusals and warnings tell apart."""

    EXCLUDED = auto()
    MALFORMED = auto()
    SIGNED = auto()
    VOUCHED_FOR = auto()
    UNSUPPORTED = auto()  # sound, but no library that can be edited safely
    NO_GAIN = auto()


class LeftAlone(NamedTuple):
    """Why a member stays byte for byte."""

    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"it is malformed: {self.detail}" if self.cause is Cause.MALFORMED else self.detail
