"""Helpers for replacing an installed file safely, and for cleaning up after a killed run."""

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
# Names with exactly 16 digits are made only under the folder's lock. So a run that holds the lock
# knows that any such file was left by a killed run, and may delete it.
LEFTOVER = re.compile(r"\.wheelslim-[0-9a-f]{16}\.partial")
_ACL = "system.posix_acl_access"
_GET_FLAGS = 0x80086601  # FS_IOC_GETFLAGS, the ioctl by which lsattr reads a file's flags
_FROZEN = 0x30  # the flags "immutable" and "append-only"
_CHOSEN_FLAGS = 0xCF  # the other flags that a person sets with chattr, such as "no dump"


def temporary_name(path: Path, under_lock: bool) -> Path:
    """Return a random, hidden name for a temporary file in the folder of `path`.

    Pass `under_lock=True` if this run has locked the folder. The name is then shorter. A later run
    deletes leftover files only if they have the shorter kind of name.
    """
    token = os.urandom(8 if under_lock else 12).hex()
    return path.with_name(f".wheelslim-{token}.partial")


def successor_name(path: Path, status: os.stat_result) -> Path:
    """Return the temporary name for the file that is to replace `path`.

    The temporary name is a hash of the old file's name, inode, size and modification time. If this
    run is killed, the next run can use the hash to find the old file. The hash matches only if the
    old file has not changed since.
    """
    state = path.name, status.st_ino, status.st_size, status.st_mtime_ns
    token = hashlib.sha256(ascii(state).encode()).hexdigest()[:16]
    return path.with_name(f".wheelslim-{token}.partial")


def finish_killed_run(
    root: Path, files: Mapping[str, os.stat_result], leftovers: Mapping[str, os.stat_result]
) -> None:
    """Clean up `leftovers`, the temporary files that a killed run left in the folder `root`.

    Most leftovers are deleted. The exception is a leftover that is a hard link to one of `files`.
    It shows that the run had replaced only some paths of a hard-linked library. Such a leftover is
    renamed to its intended path, which finishes the replacement.
    """
    inodes = {status.st_ino for status in files.values()}
    hard_links = {root / name for name, status in leftovers.items() if status.st_ino in inodes}
    if hard_links:
        for name, status in files.items():
            successor = successor_name(root / name, status)
            if successor in hard_links:
                successor.replace(root / name)
    for name in leftovers:
        (root / name).unlink(missing_ok=True)


def copy_attributes(old: Path, new: Path) -> None:
    """Give the file `new` exactly the owner, extended attributes, ACL and mode that `old` has."""
    status = old.stat()
    # The owner comes first, since changing it clears set-user-ID bits and capabilities.
    if _owner(new.stat()) != _owner(status):
        shutil.chown(new, *_owner(status))
    if sys.platform == "linux":
        wanted = _extended_attributes(old)
        inherited = _extended_attributes(new)
        for name in inherited.keys() - wanted.keys():
            os.removexattr(new, name)
        # The ACL comes last, since it may take away the right to set the others.
        for name in sorted(wanted, key=lambda name: name == _ACL):
            if inherited.get(name) != wanted[name]:
                os.setxattr(new, name, wanted[name])
    shutil.copymode(old, new)


def mount_points() -> set[Path]:
    """Return the mount points on Linux. Some may be single files, which `docker -v` can mount.

    On other systems the set is empty.
    """
    table = Path("/proc/self/mountinfo")
    if not table.exists():
        return set()
    found = set()
    for row in table.read_bytes().splitlines():
        escaped = row.split()[4]  # the fifth field, in which a space is written as \040
        unescaped = escaped.decode("unicode_escape").encode("latin-1")
        found.add(Path(os.fsdecode(unescaped)))
    return found


def why_irreplaceable(path: Path, mounted: set[Path]) -> str:
    """Return why `path` cannot be replaced by a new file with the same attributes, or "" if it can.

    `mounted` is the result of `mount_points`.
    """
    if path in mounted:
        return "it is a mount point"
    if not os.access(path.parent, os.W_OK) or _flags(path.parent) & _FROZEN:
        return "its folder is read-only"
    if path.is_symlink():
        return ""
    if _flags(path) & _FROZEN:
        return "it is immutable or append-only (see lsattr)"
    if "security.ima" in _extended_attributes(path):
        return (
            "Linux checks its content against the checksum in its security.ima attribute, "
            "so an edited file might not load"
        )
    return _why_attributes_cannot_be_copied(path)


def _why_attributes_cannot_be_copied(path: Path) -> str:
    """Try copying the attributes of `path` to an empty file. Return why it fails, or else ""."""
    trial = temporary_name(path, under_lock=True)
    try:
        trial.touch(0o600)
        copy_attributes(path, trial)
        has_same_mode = trial.stat().st_mode == path.stat().st_mode
        has_same_flags = _flags(trial) & _CHOSEN_FLAGS == _flags(path) & _CHOSEN_FLAGS
    except PermissionError:
        return "only its owner or root can create a replacement with the same owner and attributes"
    finally:
        trial.unlink(missing_ok=True)
    if has_same_mode and has_same_flags:
        return ""
    return "a replacement could not be given the same permissions and chattr flags"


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
    """Return the flags of a file as lsattr reads them, or 0 where the system has no such flags."""
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has flags
            handle = os.open(path, os.O_RDONLY)
            try:
                return int.from_bytes(fcntl.ioctl(handle, _GET_FLAGS, bytes(8))[:4], sys.byteorder)
            finally:
                os.close(handle)
    return 0
