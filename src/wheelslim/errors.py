"""The exceptions that wheelslim raises, and context managers that add file names to them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike


class WheelslimError(Exception):
    """The base class of all wheelslim errors.

    Attributes:
        message: What went wrong.
        wheel: The path of the input or other file that the error is about, or None.
        member: The file inside that input, or None.
        offset: The byte offset inside that file, or None.
        hint: What the user can do about the error, or None.
        exit_code: The status with which the command line exits.
    """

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
    """One way to make a wheel fit its size limit."""

    flags: tuple[str, ...]  # the command-line arguments to add
    size: int  # the wheel's size with those arguments
    costs: tuple[str, ...]  # what would be lost, in words


class SizeError(RequirementError):
    """A wheel is too large even after slimming. `remedies` lists options that make it fit."""

    remedies: tuple[Remedy, ...] = ()


class InputError(WheelslimError):
    """An option or an input file is invalid."""

    exit_code = 2


class MalformedError(InputError):
    """A library, or the GPU code in it, violates its file format."""


class VerificationError(WheelslimError):
    """The output failed verification, so it was discarded."""


class MachineError(WheelslimError):
    """A system failure, such as a full disk, a read-only folder or a killed worker process."""


@contextmanager
def in_wheel(wheel: str | PathLike[str]) -> Iterator[None]:
    """Record `wheel` in any WheelslimError from the block, unless the error already names one."""
    try:
        yield
    except WheelslimError as error:
        error.wheel = error.wheel or str(wheel)
        raise


@contextmanager
def errors_about(wheel: str | PathLike[str]) -> Iterator[None]:
    """Name `wheel` in the block's errors, and turn OSError and MemoryError into MachineError."""
    try:
        with in_wheel(wheel):
            yield
    except OSError as error:
        file_name = f": {error.filename}" if error.filename else ""
        raise MachineError(f"{error.strerror or error}{file_name}", wheel=str(wheel)) from error
    except MemoryError as error:
        hint = "Try -j 1, which runs one task at a time."
        raise MachineError("out of memory", wheel=str(wheel), hint=hint) from error


@contextmanager
def in_member(member: str) -> Iterator[None]:
    """Record `member` in any WheelslimError from the block, unless the error already names one."""
    try:
        yield
    except WheelslimError as error:
        error.member = error.member or member
        raise
