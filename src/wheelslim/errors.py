"""The errors that wheelslim raises on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike


class WheelslimError(Exception):
    """Root of every error. It knows the wheel, member and offset that it concerns."""

    exit_code = 3

    def __init__(
        self,
        message: str,
        *,
        wheel: str | None = None,
        member: str | None = None,
        offset: int | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.wheel = wheel
        self.member = member
        self.offset = offset
        self.hint = hint

    def __str__(self) -> str:
        offset = None if self.offset is None else f"at byte {self.offset:#x}"
        return ": ".join(part for part in (self.wheel, self.member, offset, self.message) if part)


class RequirementError(WheelslimError):
    """A GPU or size requirement cannot be met."""

    exit_code = 1


@dataclass(frozen=True)
class Remedy:
    """Flags that make a wheel fit, the size that they give, and what they cost."""

    flags: tuple[str, ...]
    size: int
    costs: tuple[str, ...]


class SizeError(RequirementError):
    """A wheel cannot be made to fit its limit. `remedies` lists the options that would."""

    remedies: tuple[Remedy, ...] = ()


class InputError(WheelslimError):
    """The options or an input file are wrong."""

    exit_code = 2


class MalformedError(InputError):
    """A library or its device code does not follow its format."""


class VerificationError(WheelslimError):
    """The output failed a check, so it was not published."""


class MachineError(WheelslimError):
    """The machine failed: a full disk, a read-only folder, a dead worker."""


@contextmanager
def in_wheel(wheel: str | PathLike[str]) -> Iterator[None]:
    """Name the wheel in our own errors."""
    try:
        yield
    except WheelslimError as error:
        error.wheel = error.wheel or str(wheel)
        raise


@contextmanager
def concerning(wheel: str | PathLike[str]) -> Iterator[None]:
    """Name the wheel in whatever goes wrong, and turn the machine's faults into ours."""
    try:
        with in_wheel(wheel):
            yield
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        raise MachineError(f"{error.strerror or error}{place}", wheel=str(wheel)) from error
    except MemoryError as error:
        raise MachineError("out of memory", wheel=str(wheel), hint="Try -j 1.") from error


@contextmanager
def in_member(member: str) -> Iterator[None]:
    """Name the member in our own errors."""
    try:
        yield
    except WheelslimError as error:
        error.member = error.member or member
        raise
