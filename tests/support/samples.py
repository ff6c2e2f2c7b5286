"""Small wheels. One around a bare fatbin holds no ELF library, so a run on it is quick."""

import io
import random
from pathlib import Path

from elftools.elf.elffile import ELFFile

from support.fatbins import make_fatbin, make_slice, targets
from support.wheels import fixture, make_wheel, members

MEMBER = "demo/kernels.fatbin"
USUAL = "sm_75 sm_80 sm_90 compute_90"


def fatbin(names: str = USUAL, size: int = 2000, codec: str = "raw") -> bytes:
    """Each slice is `size` bytes that nothing can compress, and the same on every call."""
    return make_fatbin(
        make_slice(name, random.Random(name).randbytes(size), codec) for name in names.split()
    )


def sample_wheel(folder: Path | str = "dist", names: str = USUAL, size: int = 2000, **more) -> Path:
    return make_wheel(Path(folder), {"demo/__init__.py": b"", MEMBER: fatbin(names, size)}, **more)


def kept(wheel: Path | str, member: str = MEMBER) -> str:
    """The targets in a member, spelt as `fatbin` takes them."""
    return " | ".join(map(" ".join, targets(members(Path(wheel))[member])))


def has_debug_info(library: bytes) -> bool:
    return ELFFile(io.BytesIO(library)).get_section_by_name(".debug_info") is not None


def unpack(wheel: Path | str, folder: Path) -> Path:
    """Write out a wheel's files, all executable, and return its `demo` package."""
    for name, data in members(Path(wheel)).items():
        if not name.endswith("/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
            (folder / name).chmod(0o755)
    return folder / "demo"


def fixture_wheel(folder: Path | str, *names: str, **more) -> Path:
    """A wheel that holds these built fixtures in its `demo` package."""
    return make_wheel(Path(folder), {f"demo/{name}": fixture(name) for name in names}, **more)
