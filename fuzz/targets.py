"""What the fuzzer drives. A target may refuse its input with our errors, and in no other way."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from wheelslim.errors import InputError, MalformedError
from wheelslim.formats import kernels, scan
from wheelslim.formats.binary import Edit
from wheelslim.formats.containers import Encoding, Slice
from wheelslim.formats.cuda import cubin
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.lief_model import read_model
from wheelslim.formats.pe.library import Pe
from wheelslim.formats.pe.tables import is_pe64
from wheelslim.formats.scan import writer_for
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Target
from wheelslim.options.table import parse_options
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive
from wheelslim.support import pypi_zip
from wheelslim.support.processes import CrashError, Processes
from wheelslim.support.spans import OpenFile, Span, stream
from wheelslim.verify.same.content import fingerprint

ENCODING = Encoding("lz4", 3, 3, strip_debug=True, only_changed=True)
_PROCESSES = Processes()
_SCRATCH = tempfile.TemporaryDirectory()


def container(data: bytes) -> None:
    """Fatbins and HIP bundles: whatever parses can lose a slice and parse again."""
    list(scan.search(Span.of_bytes(data)))
    found = scan.parse(Span.of_bytes(data))
    kept = found.slices[:-1]
    writer = writer_for(found)
    encoded = [writer.encode(batch, ENCODING) for batch in found.batches(kept)]
    written = b"".join(stream(writer.assemble(writer.cheapest(kept, encoded))))
    assert len(written) <= len(found.span)
    again = scan.parse(Span.of_bytes(written))
    assert [(s.target, s.opaque) for s in again.slices] == [(s.target, s.opaque) for s in kept]


def device_elf(data: bytes) -> None:
    """Cubins: stripping keeps the fingerprint that the verifier takes with another parser."""
    slice_ = Slice(Target(NVIDIA, 90), "", "raw", 0, 0, b"", Span.of_zeros(0))
    for name in kernels.kernels_in(slice_, data):
        kernels.template_of(name)
    before = fingerprint(data)
    if tables := cubin.read_tables(data):
        cubin.toolkit(tables)
        cubin.is_inert(tables)
        assert fingerprint(cubin.strip_debug(data, tables)) == before


def _isolated_lief(kind, path):
    try:
        return _PROCESSES.call(partial(read_model, kind, path), timeout=300)
    except CrashError as error:
        raise MalformedError("LIEF crashed on it") from error


def host(data: bytes) -> None:
    """ELF and PE libraries, through LIEF's process and our writers."""
    path = Path(_SCRATCH.name, "input")
    path.write_bytes(data)
    library = (Pe if is_pe64(Span.of_bytes(data)) else Elf)(path, _isolated_lief)
    if not library.why_left_alone:
        used = {region: region.size // 16 * 8 for region in library.device_regions}
        library.write(Edit("all", used=used), path.with_name("output"))


def archive(data: bytes) -> None:
    """Zip records, PyPI's rules and RECORD."""
    pypi_zip.zip_violations(Span.of_bytes(data))
    path = Path(_SCRATCH.name, "demo-1.0-py3-none-any.whl")
    path.write_bytes(data)
    with path.open("rb") as file:
        wheel = Archive(path, OpenFile(file), len(data))
        record.audit(wheel, {name: wheel.digest(name, "sha256") for name in wheel.members})


def options(data: bytes) -> None:
    """Lists of GPUs, sizes and driver versions."""
    for key in ("arch", "max_size", "min_driver", "auditwheel_args"):
        with suppress(InputError):
            for entry in parse_options({key: data.decode(errors="replace")}).slimming.defaults.arch:
                assert all(str(gpu) for gpu in entry.gpus)


TARGETS = {each.__name__: each for each in (container, device_elf, host, archive, options)}


def attempt(target: str, data: bytes) -> None:
    with suppress(InputError):
        TARGETS[target](data)
