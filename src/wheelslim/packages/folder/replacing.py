"""What it takes to replace an installed file, and to finish the work of a run that was killed."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import fcntl

TEMPORARY = re.compile(r"\.wheelslim-[0-9a-f]+\.partial")
# Only a run that holds the folder's lock makes these, so the next one may remove them.
LEFTOVER = re.compile(r"\.wheelslim-[0-9a-f]{16}\.partial")
_ACL = "system.posix_acl_access"
_GET_FLAGS = 0x80086601  # the request by which lsattr reads a file's flags
_FROZEN = 0x30  # immutable, or append-only
_CHOSEN_FLAGS = 0xCF  # those that a person sets with chattr, such as "no dump"


def temporary_name(path: Path, under_lock: bool) -> Path:
    """An unused, hidden name beside `path`."""
    return path.with_name(f".wheelslim-{os.urandom(8 if under_lock else 12).hex()}.partial")


def successor_name(path: Path, status: os.stat_result) -> Path:
    """A temporary name that tells a later run which file, in which state, is to be replaced."""
    state = path.name, status.st_ino, status.st_size, status.st_mtime_ns
    token = hashlib.sha256(ascii(state).encode()).hexdigest()[:16]
    return path.with_name(f".wheelslim-{token}.partial")


def finish_killed_run(
    root: Path, files: Mapping[str, os.stat_result], leftovers: Mapping[str, os.stat_result]
) -> None:
    """Remove temporary files. One that is a hard link to a published file is published too."""
    placed = {status.st_ino for status in files.values()}
    linked = {root / name for name, status in leftovers.items() if status.st_ino in placed}
    for name, status in files.items() if linked else ():
        if (successor := successor_name(root / name, status)) in linked:
            successor.replace(root / name)
    for name in leftovers:
        (root / name).unlink(missing_ok=True)


def copy_attributes(old: Path, new: Path) -> None:
    """Give `new` the owner, extended attributes, ACL and mode of `old`, and no others."""
    status = old.stat()
    # The owner comes first, since changing it clears set-user-ID bits and capabilities.
    if _owner(new.stat()) != _owner(status):
        shutil.chown(new, *_owner(status))
    if sys.platform == "linux":
        wanted, inherited = _extended_attributes(old), _extended_attributes(new)
        for name in inherited.keys() - wanted.keys():
            os.removexattr(new, name)
        # The ACL comes last, since it may take away the right to set the others.
        for name in sorted(wanted, key=lambda name: name == _ACL):
            if inherited.get(name) != wanted[name]:
                os.setxattr(new, name, wanted[name])
    shutil.copymode(old, new)


def mount_points() -> set[Path]:
    """Where something is mounted. On Linux a single file can be, as by `docker -v`."""
    table = Path("/proc/self/mountinfo")
    places = [row.split()[4] for row in table.read_bytes().splitlines()] if table.exists() else []
    return {Path(os.fsdecode(p.decode("unicode_escape").encode("latin-1"))) for p in places}


def why_irreplaceable(path: Path, mounted: set[Path]) -> str:
    """Why no new file could take this one's place and attributes. Empty if one could."""
    if path in mounted:
        return "it is a mount point"
    if not os.access(path.parent, os.W_OK) or _flags(path.parent) & _FROZEN:
        return "its folder is read-only"
    if path.is_symlink():
        return ""
    if _flags(path) & _FROZEN:
        return "it is immutable"
    if "security.ima" in _extended_attributes(path):
        return "the kernel holds a checksum of it, in security.ima"
    trial = temporary_name(path, under_lock=True)
    try:
        trial.touch(0o600)
        copy_attributes(path, trial)
        is_alike = trial.stat().st_mode == path.stat().st_mode
        is_alike &= not (_flags(trial) ^ _flags(path)) & _CHOSEN_FLAGS
    except PermissionError:
        return "only its owner or root could give a new file its owner and attributes"
    finally:
        trial.unlink(missing_ok=True)
    return "" if is_alike else "a new file could not be given its mode and flags"


def _owner(status: os.stat_result) -> tuple[int, int]:
    return status.st_uid, status.st_gid


def _extended_attributes(path: Path) -> dict[str, bytes]:
    if sys.platform != "linux":
        return {}
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return {}
        raise


def _flags(path: Path) -> int:
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has flags
            handle = os.open(path, os.O_RDONLY)
            try:
                return int.from_bytes(fcntl.ioctl(handle, _GET_FLAGS, bytes(8))[:4], sys.byteorder)
            finally:
                os.close(handle)
    return 0
