"""Suggest changes to the compiler's flags that would make the next build smaller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.commands.show.build_targets import LibraryBuild, target_changes
from wheelslim.commands.show.spare_members import nvidia_package_of
from wheelslim.coverage.coverage import Coverage
from wheelslim.formats.codecs import encode_lz4
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.zipped import estimate_zipped
from wheelslim.gpus.table import NVIDIA, ZSTD_DRIVER
from wheelslim.reports.show import BuildChange
from wheelslim.sizing.measure import Estimates
from wheelslim.support.sizes import human
from wheelslim.support.spans import Span

_COMPRESS_ALL = "-Xfatbin=-compress-all"
_COMPRESS_MODE = "--compress-mode=size"
# A slice names its PTX version, from which its CUDA toolkit can be told.
_PTX_OF_CUDA_12_8 = (8, 7)  # the first toolkit with --compress-mode, and with Blackwell
_PTX_OF_CUDA_13 = (9, 0)  # the first toolkit that compresses with zstd by default
_UNKNOWN_PTX = (0, 0)
_FIRST_BLACKWELL = 100
_FLAGS_OFFSET = 40  # in a slice's header
_BUILT_WITH_G = 0x2  # one of those flags
_SAMPLES = 16
_SAMPLE_BYTES = 2**20


class _CudaSlice(NamedTuple):
    """A slice of a CUDA fatbin, with its fatbin and its library."""

    build: LibraryBuild
    container: Container
    slice: Slice

    @property
    def copies(self) -> int:
        """How many identical copies of its library the input holds."""
        return len(self.build.names)


def build_changes(coverage: Coverage, estimates: Estimates, least: float) -> list[BuildChange]:
    """Return the build changes that would save more than `least` bytes, the largest saving first.

    The list ends with commonly advised changes that would not help this input, each with the
    reason.
    """
    # NVIDIA's own libraries are left out, because the wheel's maintainer cannot rebuild them.
    codes = [code for code in coverage.codes if not nvidia_package_of(code.library.name)]
    builds = [LibraryBuild.of(code, coverage) for code in codes]
    slices = list(_cuda_slices(builds))
    found = []
    if builds:
        found.append(_host_debug_change(builds, estimates))
    if slices:
        found += target_changes(list(dict.fromkeys(each.build for each in slices)), estimates)
        found += _device_debug_changes(slices, estimates)
        found += _compression_changes(slices, estimates)
    changes = [_dismissed_if_small(change, least) for change in found]
    changes.sort(key=lambda change: -change.saving)
    # If a flag helps some libraries, the report does not also say that it fails to help others.
    advised = {_flag_of(change) for change in changes if change.helps}
    return [change for change in changes if change.helps or _flag_of(change) not in advised]


def _cuda_slices(builds: Sequence[LibraryBuild]) -> Iterator[_CudaSlice]:
    """Yield the NVIDIA slices of these libraries, except slices that are not understood."""
    for build in builds:
        for located, slice_ in build.library.slices():
            if located.container.vendor == NVIDIA and not slice_.opaque:
                yield _CudaSlice(build, located.container, slice_)


def _dismissed_if_small(change: BuildChange, least: float) -> BuildChange:
    """Return `change` as it is, or mark it as unhelpful if it saves `least` bytes or fewer."""
    if not change.helps or change.saving > least:
        return change
    why = f"it would save only about {human(max(change.saving, 0))}"
    return BuildChange.unhelpful(change.topic, _flag_of(change), why, change.members)


def _flag_of(change: BuildChange) -> str:
    return change.change.removeprefix("add ")


def _members(slices: Sequence[_CudaSlice]) -> tuple[str, ...]:
    """Return the names of the libraries that hold these slices."""
    return tuple(dict.fromkeys(name for each in slices for name in each.build.names))


def _host_debug_change(builds: Sequence[LibraryBuild], estimates: Estimates) -> BuildChange:
    """Return the advice to compile host code without -g, or a note that it has no debug info."""
    sizes = {}
    for build in builds:
        if size := estimates.hosts[build.library].zipped["host_debug"]:
            sizes.update(dict.fromkeys(build.names, size))
    if not sizes:
        return BuildChange.unhelpful("host_debug", "dropping -g", "there is no host debug info", ())
    return BuildChange(
        topic="host_debug",
        change="drop -g",
        helps=True,
        note="debuggers lose the source lines of host code",
        saving=sum(sizes.values()),
        members=tuple(sizes),
        cmake="-DCMAKE_BUILD_TYPE=Release",
        pytorch='add "-g0" to extra_compile_args["cxx"], since Python\'s own flags have -g',
        nvcc="remove -g",
    )


def _device_debug_changes(
    slices: Sequence[_CudaSlice], estimates: Estimates
) -> Iterator[BuildChange]:
    """Yield the advice to drop -G or -lineinfo, or say that the GPU code has no debug info."""
    with_g = []
    with_lineinfo = []
    for each in slices:
        if not estimates.slices[each.slice].debug_share:
            continue
        if each.slice.header[_FLAGS_OFFSET] & _BUILT_WITH_G:
            with_g.append(each)
        else:
            with_lineinfo.append(each)
    if with_g:
        cost = (
            "cuda-gdb loses variables and source lines; without -G, nvcc also optimises the "
            "code, which saves more and runs faster"
        )
        yield _drop_debug_flag("-G", with_g, estimates, cost)
    if with_lineinfo:
        cost = "profilers and compute-sanitizer lose source lines"
        yield _drop_debug_flag("-lineinfo", with_lineinfo, estimates, cost)
    if not with_g and not with_lineinfo:
        why = "the device code has no debug info"
        yield BuildChange.unhelpful("device_debug", "dropping -lineinfo or -G", why, ())


def _drop_debug_flag(
    flag: str, slices: Sequence[_CudaSlice], estimates: Estimates, cost: str
) -> BuildChange:
    """Return the advice to remove an nvcc flag that put debug info into these slices."""
    saving = 0.0
    for each in slices:
        estimate = estimates.slices[each.slice]
        saving += estimate.zipped * estimate.debug_share * each.copies
    return BuildChange(
        topic="device_debug",
        change=f"drop {flag}",
        helps=True,
        note=cost,
        saving=int(saving),
        members=_members(slices),
        cmake=f"remove {flag} from CMAKE_CUDA_FLAGS and target_compile_options",
        pytorch=f'remove "{flag}" from extra_compile_args["nvcc"]',
        nvcc=f"remove {flag}",
    )


def _compression_changes(
    slices: Sequence[_CudaSlice], estimates: Estimates
) -> Iterator[BuildChange]:
    """Yield advice on nvcc's compression flags, separately for each generation of the toolkit."""
    version: dict[LibraryBuild, tuple[int, int]] = defaultdict(lambda: _UNKNOWN_PTX)
    for each in slices:
        version[each.build] = max(version[each.build], _least_ptx_version(each))
    from_13 = [each for each in slices if version[each.build] >= _PTX_OF_CUDA_13]
    before_13 = [each for each in slices if version[each.build] < _PTX_OF_CUDA_13]
    from_12_8 = [each for each in before_13 if version[each.build] >= _PTX_OF_CUDA_12_8]
    before_12_8 = [each for each in before_13 if version[each.build] < _PTX_OF_CUDA_12_8]
    driver = f"driver {ZSTD_DRIVER} or newer"
    for group, cost in (
        (from_13, "the build takes longer; with CUDA 13, this flag needs no newer driver"),
        (from_12_8, f"needs {driver}"),
        (before_12_8, f"needs CUDA 12.8 or newer to build, and {driver} to run"),
    ):
        if group:
            yield _compress_mode_change(group, estimates, cost)
    if from_13 and all(each.slice.codec != "raw" for each in from_13):
        yield _already_compressed(from_13)
    if before_13:
        yield _compress_all_change(before_13, estimates)


def _least_ptx_version(each: _CudaSlice) -> tuple[int, int]:
    """Return a lower bound for the PTX version of the toolkit that built a slice."""
    if each.container.toolkit >= 13:
        return _PTX_OF_CUDA_13
    if each.slice.ptx_version:
        return each.slice.ptx_version
    if each.slice.target and each.slice.target.number >= _FIRST_BLACKWELL:
        return _PTX_OF_CUDA_12_8
    return _UNKNOWN_PTX


def _compress_mode_change(
    slices: Sequence[_CudaSlice], estimates: Estimates, cost: str
) -> BuildChange:
    """Return the advice to add --compress-mode=size, with what zstd would save on these slices."""
    saving = 0.0
    for each in slices:
        if each.build.needs(each.slice):
            estimate = estimates.slices[each.slice]
            gain = estimate.stripped - estimate.with_zstd - len(each.slice.header)
            saving += max(0, gain) * each.copies
    return _add_compression_flag(_COMPRESS_MODE, slices, saving, cost)


def _compress_all_change(slices: Sequence[_CudaSlice], estimates: Estimates) -> BuildChange:
    """Return the advice to add -compress-all, or a note on why that would not help.

    The slices must come from a toolkit older than CUDA 13, which compresses with LZ4.
    """
    raw = [each for each in slices if each.slice.codec == "raw" and each.slice.content_size]
    if not raw:
        return _already_compressed(slices)
    zipped = sum(estimates.slices[each.slice].zipped * each.copies for each in raw)
    saving = zipped * (1 - _zipped_ratio_with_lz4(raw))
    if saving > 0:
        return _add_compression_flag(_COMPRESS_ALL, raw, saving, "loading takes a little longer")
    why = (
        "this toolkit uses LZ4, whose output zips worse than uncompressed code: the wheel would "
        f"grow by about {human(int(-saving))}, and only the installed files shrink"
    )
    return BuildChange.unhelpful("compression", _COMPRESS_ALL, why, _members(raw))


def _zipped_ratio_with_lz4(raw: Sequence[_CudaSlice]) -> float:
    """Estimate the zipped size of these raw slices after nvcc's LZ4, divided by that without it.

    The ratio is often above 1, because LZ4's output zips worse than a raw cubin does.
    """
    by_size = sorted(raw, key=lambda each: each.slice.size, reverse=True)
    step = len(raw) // _SAMPLES + 1
    before = after = 0
    for each in by_size[::step]:
        sample = each.slice.payload.peek(0, _SAMPLE_BYTES)
        before += estimate_zipped(Span.of_bytes(sample))
        after += estimate_zipped(Span.of_bytes(encode_lz4(sample, 0)))
    return after / max(before, 1)


def _add_compression_flag(
    flag: str, slices: Sequence[_CudaSlice], saving: float, cost: str
) -> BuildChange:
    """Return the advice to add an nvcc flag to the build of these slices."""
    return BuildChange(
        topic="compression",
        change=f"add {flag}",
        helps=True,
        note=cost,
        saving=int(saving),
        members=_members(slices),
        cmake=f'-DCMAKE_CUDA_FLAGS="{flag}"',
        pytorch=f'add "{flag}" to extra_compile_args["nvcc"]',
        nvcc=flag,
    )


def _already_compressed(slices: Sequence[_CudaSlice]) -> BuildChange:
    """Return the note that -compress-all would not help, because these slices are compressed."""
    why = "every slice is compressed already"
    return BuildChange.unhelpful("compression", _COMPRESS_ALL, why, _members(slices))
