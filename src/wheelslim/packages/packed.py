"""Recognise compressed files, tarballs and conda packages, none of which wheelslim opens."""

from __future__ import annotations

import re
from pathlib import Path

from wheelslim.errors import InputError

# The magic numbers of gzip, zstd, xz, bzip2, LZ4, zip, 7z, SquashFS and tar.
_PACKED = re.compile(
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x04\x22\x4d\x18|PK\x03\x04"
    rb"|7z\xbc\xaf\x27\x1c|hsqs|.{257}ustar[\0 ]",
    re.DOTALL,
)
IMAGE_ADVICE = (
    "To slim a container image, run wheelslim repair --in-place in a build stage that starts FROM "
    "that image, and copy the result into a new one. docs/images.md has the recipe."
)


def is_packed(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, marks a compressed file or a tarball."""
    return bool(_PACKED.match(head))


def refuse_if_packed(path: Path, head: bytes) -> None:
    """Raise `InputError` with advice if a file is a conda package, a tarball or compressed.

    `head` is the start of the file. Any other zip file passes, because it may be a wheel.
    """
    if not is_packed(head):
        return
    if path.name.endswith((".conda", ".tar.bz2")):
        raise InputError(
            "this looks like a conda package, which wheelslim cannot read or edit",
            hint="Install it, and give wheelslim the environment's folder "
            "(repair needs --in-place).",
        )
    if not head.startswith(b"PK"):
        raise InputError(
            "this is a tarball or a compressed file, which wheelslim cannot read or edit",
            hint=f"Unpack it, and give wheelslim the folder. {IMAGE_ADVICE}",
        )
