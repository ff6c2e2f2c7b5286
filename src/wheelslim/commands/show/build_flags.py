"""Advice on the compiler's flags, so that the next build is small by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.commands.show.build_targets import Built, target_changes
from wheelslim.commands.show.waste import nvidia_package_of
from wheelslim.coverage.coverage import Coverage
from wheelslim.formats.codecs import encode_lz4
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.zipped import estimate_zipped
from wheelslim.gpus.table import NVIDIA, ZSTD_DRIVER
from wheelslim.reports.show import BuildChange
from wheelslim.sizing.measure import Estimates
from wheelslim.support.sizes import human
from wheelslim.support.spans import Span

_COMPRESS_ALL, _COMPRESS_MODE = "-Xfatbin=-compress-all", "--compress-mode=size"
_FIRST_PTX_WITH_MODE = (8, 7)  # of CUDA 12.8, which brought --compress-mode
_FLAGS_AT, _BUILT_WITH_G = 40, 0x2  # in a slice's header
_SAMPLES, _SAMPLE_BYTES = 16, 2**20


class _Piece(NamedTuple):
    """A slice of a fatbin, with its container and its library."""

    built: Built
    container: Container
    slice: Slice


def build_changes(coverage: Coverage, estimates: Estimates, least: float) -> list[BuildChange]:
    """The changes that save more than `least` bytes, the largest first; then the futile ones."""
    # NVIDIA's own libraries are not the maintainer's to rebuild.
    builds = [
        Built.of(code, coverage)
        for code in coverage.codes
        if not nvidia_package_of(code.library.name)
    ]
    pieces = [
        _Piece(built, located.container, slice_)
        for built in builds
        for located, slice_ in built.library.slices()
        if located.container.vendor == NVIDIA and not slice_.opaque
    ]
    found = [_host_debug(builds, estimates)] if builds else []
    if pieces:
        found += target_changes(list(dict.fromkeys(piece.built for piece in pieces)), estimates)
        found += (*_device_debug(pieces, estimates), *_compression(pieces, estimates))

    def weighed(change: BuildChange) -> BuildChange:
        if not change.helps or change.saving > least:
            return change
        why = f"it would save only about {human(max(change.saving, 0))}"
        return BuildChange.in_vain(change.topic, _flag_of(change), why, change.members)

    changes = sorted(map(weighed, found), key=lambda change: -change.saving)
    # A flag that helps some libraries is advised, whatever it does for the others.
    advised = {_flag_of(change) for change in changes if change.helps}
    return [change for change in changes if change.helps or _flag_of(change) not in advised]


def _flag_of(change: BuildChange) -> str:
    return change.change.removeprefix("add ")


def _members(pieces: Sequence[_Piece]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for piece in pieces for name in piece.built.names))


def _host_debug(builds: Sequence[Built], estimates: Estimates) -> BuildChange:
    sizes = {
        name: size
        for built in builds
        for name in built.names
        if (size := estimates.hosts[built.library].zipped["host_debug"])
    }
    if not sizes:
        return BuildChange.in_vain("host_debug", "dropping -g", "there is no host debug info", ())
    return BuildChange(
        "host_debug",
        "drop -g",
        True,
        "debuggers lose the source lines of host code",
        sum(sizes.values()),
        tuple(sizes),
        cmake="-DCMAKE_BUILD_TYPE=Release",
        pytorch='add "-g0" to extra_compile_args["cxx"], since Python\'s own flags have -g',
        nvcc="remove -g",
    )


def _device_debug(pieces: Sequence[_Piece], estimates: Estimates) -> Iterator[BuildChange]:
    having = [piece for piece in pieces if estimates.slices[piece.slice].debug_share]
    if not having:
        why = "the device code has no debug info"
        yield BuildChange.in_vain("device_debug", "dropping -lineinfo or -G", why, ())
    for flag, cost in (
        ("-G", "cuda-gdb loses variables and lines; optimised code saves more, and runs faster"),
        ("-lineinfo", "profilers and compute-sanitizer lose source lines"),
    ):
        flagged = [
            p for p in having if bool(p.slice.header[_FLAGS_AT] & _BUILT_WITH_G) == (flag == "-G")
        ]
        costs = [(estimates.slices[piece.slice], len(piece.built.names)) for piece in flagged]
        if flagged:
            yield BuildChange(
                "device_debug",
                f"drop {flag}",
                True,
                cost,
                int(sum(cost.zipped * cost.debug_share * copies for cost, copies in costs)),
                _members(flagged),
                cmake=f"remove {flag} from CMAKE_CUDA_FLAGS and target_compile_options",
                pytorch=f'remove "{flag}" from extra_compile_args["nvcc"]',
                nvcc=f"remove {flag}",
            )


def _compression(pieces: Sequence[_Piece], estimates: Estimates) -> Iterator[BuildChange]:
    """Each toolkit has flags of its own, and a wheel may hold builds by several."""
    newest: dict[Built, tuple[int, int]] = {}
    for piece in pieces:
        newest[piece.built] = max(newest.get(piece.built, (0, 0)), _ptx_version_at_least(piece))
    with_zstd = [piece for piece in pieces if newest[piece.built] >= (9, 0)]
    with_lz4 = [piece for piece in pieces if newest[piece.built] < (9, 0)]
    with_mode = [piece for piece in with_lz4 if newest[piece.built] >= _FIRST_PTX_WITH_MODE]
    older = [piece for piece in with_lz4 if newest[piece.built] < _FIRST_PTX_WITH_MODE]
    driver = f"needs driver {ZSTD_DRIVER} or newer"
    for group, cost in (
        (with_zstd, "the build takes longer; CUDA 13 needs no newer driver for it"),
        (with_mode, driver),
        (older, f"needs CUDA 12.8 or newer to build, and {driver.removeprefix('needs ')} to run"),
    ):
        if group:
            yield _compress_mode(group, estimates, cost)
    if with_zstd and all(piece.slice.codec != "raw" for piece in with_zstd):
        yield _all_compressed(with_zstd)
    if with_lz4:
        yield _compress_all_with_lz4(with_lz4, estimates)


def _ptx_version_at_least(piece: _Piece) -> tuple[int, int]:
    """The PTX version of the oldest toolkit that can have built it, as far as that matters."""
    if piece.container.toolkit >= 13:
        return 9, 0
    is_blackwell = piece.slice.target and piece.slice.target.number >= 100
    return piece.slice.ptx_version or (_FIRST_PTX_WITH_MODE if is_blackwell else (0, 0))


def _adding(flag: str, pieces: Sequence[_Piece], saving: float, cost: str) -> BuildChange:
    return BuildChange(
        "compression",
        f"add {flag}",
        True,
        cost,
        int(saving),
        _members(pieces),
        cmake=f'-DCMAKE_CUDA_FLAGS="{flag}"',
        pytorch=f'add "{flag}" to extra_compile_args["nvcc"]',
        nvcc=flag,
    )


def _compress_mode(pieces: Sequence[_Piece], estimates: Estimates, cost: str) -> BuildChange:
    def saving(piece: _Piece) -> float:
        estimate = estimates.slices[piece.slice]
        return max(0, estimate.stripped - estimate.with_zstd - len(piece.slice.header)) * len(
            piece.built.names
        )

    needed = (piece for piece in pieces if piece.built.needs(piece.slice))
    return _adding(_COMPRESS_MODE, pieces, sum(map(saving, needed)), cost)


def _all_compressed(pieces: Sequence[_Piece]) -> BuildChange:
    why = "every slice is compressed already"
    return BuildChange.in_vain("compression", _COMPRESS_ALL, why, _members(pieces))


def _compress_all_with_lz4(pieces: Sequence[_Piece], estimates: Estimates) -> BuildChange:
    """nvcc's quick LZ4 often zips worse than the raw cubins, so a sample is tried."""
    raw = [piece for piece in pieces if piece.slice.codec == "raw" and piece.slice.content_size]
    if not raw:
        return _all_compressed(pieces)
    by_size = sorted(raw, key=lambda piece: piece.slice.size, reverse=True)
    samples = [p.slice.payload.peek(0, _SAMPLE_BYTES) for p in by_size[:: len(raw) // _SAMPLES + 1]]
    packed = [encode_lz4(sample, 0) for sample in samples]
    before, after = (
        sum(estimate_zipped(Span.of_bytes(data)) for data in side) for side in (samples, packed)
    )
    zipped = sum(estimates.slices[piece.slice].zipped * len(piece.built.names) for piece in raw)
    saving = zipped * (1 - after / max(before, 1))
    if saving > 0:
        return _adding(_COMPRESS_ALL, raw, saving, "loading takes a little longer")
    why = (
        f"this toolkit uses LZ4, which zips worse: the wheel would grow by about "
        f"{human(int(-saving))}, and only the installed files shrink"
    )
    return BuildChange.in_vain("compression", _COMPRESS_ALL, why, _members(raw))
