"""Ask the system's own loader which device code a library hands to the runtime."""

import ctypes
import hashlib
import itertools
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

from support.fatbins import SIGNATURE, bundle_targets, targets

# Not taken from support.wheels, whose imports would slow every child down.
_TESTS = Path(__file__).resolve().parents[1]
_STUB = _TESTS.parent / "fixtures" / "built" / "libcudart_stub.so"
_CUDA_WRAPPER, _HIP_WRAPPER = 0x466243B1, 0x48495046


def registered_targets(path: Path) -> list[list[str]]:
    """Load a library in a child process, and list the targets behind each wrapper it registers.

    An -rdc library registers its linked fatbin alone. A library that exports `fixture_wrapper`
    is asked for its wrappers instead.
    """
    command = [sys.executable, "-m", "support.loader", str(Path(path).resolve())]
    child = subprocess.run(command, cwd=_TESTS, capture_output=True, text=True, timeout=60)
    assert child.returncode == 0, f"loading {path} ended with {child.returncode}:\n{child.stderr}"
    return json.loads(child.stdout)


def registered_fatbins(path: Path, **environment: str) -> list[str]:
    """The SHA-256 of each fatbin that a library registers. Links in its path are not resolved."""
    command = [sys.executable, "-m", "support.loader", str(Path(path).absolute()), "digests"]
    env = os.environ | environment
    return json.loads(subprocess.check_output(command, cwd=_TESTS, env=env, timeout=60))


def _digest(wrapper: int) -> str:
    (address,) = struct.unpack("<8xQ", ctypes.string_at(wrapper, 16))
    (size,) = struct.unpack("<8xQ", ctypes.string_at(address, 16))
    return hashlib.sha256(ctypes.string_at(address, 16 + size)).hexdigest()


def _load(path: str, describe) -> list:
    stub = ctypes.CDLL(str(_STUB), os.RTLD_GLOBAL)
    library = ctypes.CDLL(path)
    answer = library.fixture_answer()
    assert answer == 42, f"fixture_answer returned {answer}"
    get_wrapper = getattr(library, "fixture_wrapper", stub.stub_wrapper)
    get_wrapper.restype = ctypes.c_void_p
    wrappers = itertools.takewhile(bool, map(get_wrapper, itertools.count()))
    return list(map(describe, wrappers))


def _follow(wrapper: int) -> list[str]:
    magic, _, address = struct.unpack("<IIQ", ctypes.string_at(wrapper, 16))
    if magic == _HIP_WRAPPER:
        return bundle_targets(ctypes.string_at(address, _bundle_size(address)))
    assert magic == _CUDA_WRAPPER, f"a wrapper has the magic {magic:#x}"
    signature, size = struct.unpack("<8sQ", ctypes.string_at(address, 16))
    assert signature == SIGNATURE, "a wrapper does not point at a fatbin"
    return targets(ctypes.string_at(address, 16 + size))[0]


def _bundle_size(address: int) -> int:
    header = ctypes.string_at(address, 32)
    if header.startswith(b"CCOB"):
        return struct.unpack_from({2: "<I", 3: "<Q"}[header[4]], header, 8)[0]
    assert header.startswith(b"__CLANG_OFFLOAD_BUNDLE__"), "a wrapper does not point at a bundle"
    end = position = 32
    for _ in range(struct.unpack_from("<Q", header, 24)[0]):
        offset, size, length = struct.unpack("<QQQ", ctypes.string_at(address + position, 24))
        position += 24 + length
        end = max(end, position, offset + size)
    return end


if __name__ == "__main__":
    print(json.dumps(_load(sys.argv[1], _digest if sys.argv[2:] else _follow)))
