"""Repair very large inputs, each at a tenth of its size and at full size.

The case link-2GiB slims objects that are too large to link, and links them.
"""

import argparse
import base64
import hashlib
import random
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from corpus import fetch
from measure import MIB, measure, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice

Members = Iterable[tuple[str, Iterable[bytes]]]


def filler(seed: int, size: int) -> bytes:
    """Bytes that compress to about a third, as code does."""
    noise = random.Random(seed).randbytes(size // 3 + 64)
    return b"".join(noise[at : at + 64] * 3 for at in range(0, len(noise), 64))[:size]


def wrapped_fatbin(file: str) -> list[str]:
    """The lines of assembly that embed a fatbin as nvcc does."""
    fatbin = ['.section .nv_fatbin,"a"', ".balign 8", f'at_{file}: .incbin "{file}"']
    wrapper = ['.section .nvFatBinSegment,"aw"', ".balign 8", ".long 0x466243B1, 1"]
    return [*fatbin, *wrapper, f".quad at_{file}, 0"]


def large_library(scale: int) -> Members:
    """Code cannot reach across 2 GiB, so the linker has to put the fatbins last."""
    block, assembly = filler(0, 8 * MIB), ['.section .note.GNU-stack,""']
    targets = ("sm_80", "sm_90", "compute_80", "compute_90")  # compute_80 is unreachable
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number in range(9 * scale):
            content = b"%8d" % number + block
            slices = [make_slice(target, content) for target in targets]
            (folder / str(number)).write_bytes(make_fatbin(slices))
            assembly += wrapped_fatbin(str(number))
        (folder / "large.s").write_text("\n".join([*assembly, ""]))
        script = "SECTIONS { .nv_fatbin ALIGN(4096) + 4096 : { *(.nv_fatbin) } } INSERT AFTER .bss"
        (folder / "last.ld").write_text(script)
        command = ["gcc", "-shared", "-Wl,-T,last.ld", "-o", "large.so", "large.s"]
        subprocess.run(command, cwd=folder, check=True)
        yield "demo/large.so", [(folder / "large.so").read_bytes()]


def large_member(scale: int) -> Members:
    yield "demo/weights.bin", [filler(0, 8 * MIB)] * (52 * scale)


def many_members(scale: int) -> Members:
    for number in range(10_000 * scale):
        yield f"demo/{number // 100}/{number}.py", [b"value = %d\n" % number]


def many_fatbins(scale: int) -> Members:
    fatbins = [
        make_fatbin([make_slice(target, filler(number, 8192)) for target in ("sm_80", "sm_90")])
        for number in range(1000 * scale)
    ]
    yield "demo/many.so", [make_library(fatbins)]


def many_sections(scale: int) -> Members:
    count = 7000 * scale
    names = b"\0.shstrtab\0.debug_line\0.text.kernel\0"
    body = filler(0, 256 * count)
    rows = [(0, 0, 0, count + 3), (1, 3, 64, len(names)), (11, 1, 128, len(body))]
    rows += [(23, 1, 128 + len(body) + 256 * number, 256) for number in range(count)]
    table = b"".join(
        struct.pack("<IIQQQQIIQQ", name, kind, 0, 0, offset, size, 0, 0, 8, 0)
        for name, kind, offset, size in rows
    )
    # A section count of 0 sends readers to the first row for the real one.
    fields = (b"\x7fELF\2\1\1", 2, 190, 126, 0, 0, 128 + 2 * len(body), 0, 64, 56, 0, 64, 0, 1)
    cubin = struct.pack("<16sHHIQQQI6H", *fields) + names.ljust(64, b"\0") + body * 2 + table
    yield "demo/sections.so", [make_library([make_fatbin([make_slice("sm_90", cubin)])])]


CASES: dict[str, Callable[[int], Members]] = {
    "library-2GiB": large_library,
    "member-4GiB": large_member,
    "members-100000": many_members,
    "fatbins-10000": many_fatbins,
    "sections-70000": many_sections,
}
LINK_CASE = "link-2GiB"


def with_metadata(members: Members) -> Iterator[tuple[str, Iterable[bytes]]]:
    yield from members
    yield "demo/debug.so", [make_library([], debug_size=2**16)]  # so that the zip is rewritten
    yield "demo-1.0.dist-info/METADATA", [b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n"]
    tag = b"Tag: py3-none-linux_x86_64\n"
    yield "demo-1.0.dist-info/WHEEL", [b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\n", tag]


def write_wheel(folder: Path, members: Members) -> Path:
    path, record = folder / "demo-1.0-py3-none-linux_x86_64.whl", []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, chunks in with_metadata(members):
            digest, size = hashlib.sha256(), sum(map(len, chunks))
            with archive.open(name, "w", force_zip64=size >= 2**31) as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            encoded = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
            record.append(f"{name},sha256={encoded},{size}\n")
        archive.writestr(
            "demo-1.0.dist-info/RECORD", "".join(record) + "demo-1.0.dist-info/RECORD,,\n"
        )
    return path


def load(library: Path) -> None:
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, library], check=True)


def repair(wheel: Path, folder: Path, install: bool) -> list[object]:
    seconds, peak = measure("wheelslim", "repair", "-w", folder / "out", wheel)
    output = folder / "out" / wheel.name
    with zipfile.ZipFile(wheel) as archive:
        largest = max(row.file_size for row in archive.infolist())
    if install:
        command = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-cache", "--no-index"]
        subprocess.run([*command, "--target", folder / "site", output], check=True)
        for library in folder.glob("site/demo/*.so"):
            load(library)
    sizes = f"{wheel.stat().st_size / MIB:.1f} to {output.stat().st_size / MIB:.1f}"
    return [sizes, largest // MIB, peak // MIB, round(seconds, 1)]


def overflowing_link(folder: Path) -> list[object]:
    """Each object has code that reaches its data across all the objects' fatbins."""
    block, objects = filler(0, 16 * MIB), [folder / f"{number}.o" for number in range(17)]
    targets = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "compute_120")
    assembly = ['.section .note.GNU-stack,""', ".bss", "data: .quad 0"]
    assembly += [".text", "lea data(%rip), %rax", *wrapped_fatbin("fatbin")]
    (folder / "unit.s").write_text("\n".join([*assembly, ""]))
    for number, path in enumerate(objects):
        slices = [make_slice(t, f"{number:8}{t:16}".encode() + block) for t in targets]
        (folder / "fatbin").write_bytes(make_fatbin(slices))
        subprocess.run(["gcc", "-c", "unit.s", "-o", path], cwd=folder, check=True)
    link = ["gcc", "-shared", "-o", folder / "linked.so", *objects]
    refused = subprocess.run(link, capture_output=True, text=True)
    if "relocation truncated to fit" not in refused.stderr:
        sys.exit(f"the link was to overflow, but gave: {refused.stderr}")
    before = [path.stat().st_size for path in objects]
    seconds, peak = measure("wheelslim", "repair", "--in-place", "--arch", "H100", *objects)
    subprocess.run(link, check=True)
    load(folder / "linked.so")
    sizes = f"{sum(before) / MIB:.1f} to {sum(path.stat().st_size for path in objects) / MIB:.1f}"
    return [sizes, max(before) // MIB, peak // MIB, round(seconds, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, LINK_CASE, "cublas", "torch"])
    rows = []
    for name in parser.parse_args().cases:
        results = []
        for scale in (1, 10) if name in CASES else (0,):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                if name == LINK_CASE:
                    results.append(overflowing_link(folder))
                    continue
                wheel = write_wheel(folder, CASES[name](scale)) if scale else fetch(name)
                results.append(repair(wheel, folder, install=scale == 10))
        rows.append([name, *results[-1], results[0][-1] if name in CASES else ""])
        print(rows[-1], file=sys.stderr)
    sizes = ["wheel, MiB", "largest member, MiB", "peak memory, MiB"]
    print_table(["case", *sizes, "seconds", "seconds at a tenth"], rows)


if __name__ == "__main__":
    main()
