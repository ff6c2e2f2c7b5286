"""Fuzz one parser with atheris: python fuzz/run.py TARGET FOLDER [libFuzzer flags]."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["wheelslim"]):
    from targets import attempt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.wheels import fixture, make_wheel


def seeds(target: str) -> list[bytes]:
    codecs = ("raw", "lz4", "zstd")
    fatbin = make_fatbin(
        [make_slice(f"sm_{n}", b"code" * 40, c) for n, c in zip((75, 80, 90), codecs, strict=True)]
    )
    if target == "container":
        plain, packed = fixture("hip.so"), fixture("hip_compressed.so")
        bundles = plain[plain.find(b"__CLANG_OFFLOAD_BUNDLE__") :], packed[packed.find(b"CCOB") :]
        return [fatbin, fixture("kernels.fatbin"), *bundles]
    if target == "device_elf":
        found = (
            s.content
            for name in ("lineinfo.so", "rdc.so")
            for f in slices(fixture(name))
            for s in f
        )
        return sorted((content for content in found if content[:4] == b"\x7fELF"), key=len)[:4]
    if target == "host":
        return [make_library([fatbin], debug_size=64), fixture("host32.so"), fixture("windows.dll")]
    if target == "archive":
        with tempfile.TemporaryDirectory() as scratch:
            files = {"demo/": b"", "demo/é.py": b"x = 1\n" * 20}
            return [make_wheel(Path(scratch), files, tag="py3-none-any").read_bytes()]
    return [b"sm_90a;80-real 7.5+PTX,RTX 4090 gfx90a:xnack- gfx11-generic", b"1.5 GiB", b"550.54"]


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(name)):
        (folder / f"seed-{number}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], *sys.argv[2:], f"-artifact_prefix={folder}-"], partial(attempt, name)
    )
    atheris.Fuzz()
