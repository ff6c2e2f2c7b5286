"""Compressed files, tarballs and conda packages. They are recognised, and never opened."""

from __future__ import annotations

import re
from pathlib import Path

from wheelslim.errors import InputError

# gzip, zstd, xz, bzip2, LZ4, zip, 7z, SquashFS and tar.
_PACKED = re.compile(
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x04\x22\x4d\x18|PK\x03\x04"
    rb"|7z\xbc\xaf\x27\x1c|hsqs|.{257}ustar[\0 ]",
    re.DOTALL,
)
IMAGE_ADVICE = (
    "To slim an image, run wheelslim repair --in-place in a build stage that starts FROM it, and "
    "copy the result: docs/images.md has the recipe."
)


def is_packed(head: bytes) -> bool:
    """Whether a file that starts so is compressed, or a tarball."""
    return bool(_PACKED.match(head))


def refuse_if_packed(path: Path, head: bytes) -> None:
    """Raise an error that says what to do instead, if this input is packed and is no wheel."""
    if not is_packed(head):
        return
    if path.name.endswith((".conda", ".tar.bz2")):
        hint = "Install it, and give wheelslim the environment's folder (repair needs --in-place)."
        raise InputError("it looks like a conda package, which is not read or edited", hint=hint)
    if not head.startswith(b"PK"):
        hint = f"Unpack it, and give wheelslim the folder. {IMAGE_ADVICE}"
        raise InputError(
            "it is a tarball or a compressed file, which is not read or edited", hint=hint
        )
