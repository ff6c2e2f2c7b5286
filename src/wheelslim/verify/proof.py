"""What a verification proved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verification:
    """What was re-read from the finished wheel and found right."""

    members: int
    libraries: int  # members that were edited
    fatbins: int
    slices: int
    compressed_slices: int  # kept slices that were compressed in the input
