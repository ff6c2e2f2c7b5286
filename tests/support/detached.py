"""Move a library's containers into a device library, with no planner and no change to them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from support.device_library import Exported, device_library
from wheelslim.formats import scan
from wheelslim.formats.binary import Detach, Edit
from wheelslim.support.spans import Span, stream, write_file
from wheelslim.verify.judges.linker import link
from wheelslim.verify.read.library import read_image
from wheelslim.verify.same.host_code import check_host_code

SONAME = "libdevice.so"


def plan(host, staying=(), salt=b"", folders=(".",)) -> tuple[Edit, list[Exported]]:
    """Detach the wrapped containers, but for the positions in `staying`. No other one moves."""
    wrapped = sorted({wrapper.target for wrapper in host.wrappers} - {None})
    leaving = {offset for index, offset in enumerate(wrapped) if index not in staying}
    edit, symbols, exported = Edit("debug"), {}, []
    for region in host.device_regions:
        edit.used[region] = 0
        for container in scan.walk(host.data.part(region.offset, region.size)):
            span = container.span
            if span.offset not in leaving:
                edit.used[region] = span.offset + len(span) - region.offset
                continue
            name = symbols[span.offset] = "code_" + hashlib.sha256(salt + span.read()).hexdigest()
            exported.append(Exported(name, region.name, container.alignment, [span]))
            edit.patches.append((span.offset, Span.of_zeros(len(span))))
    edit.detach = Detach(SONAME, symbols, folders)
    return edit, exported


def write_device_library(host, folder: Path, exported) -> None:
    write_file(folder / SONAME, stream(device_library(host, SONAME, exported)))


def installed_in(root: Path) -> dict[str, Span]:
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): Span.of_file(path) for path in files}


@dataclass
class Detached:
    """A host library beside its device library."""

    original: Span
    path: Path
    folders: tuple[str, ...]

    def verify(self) -> None:
        """Check the host, and that each detached wrapper leads to the bytes that it led to."""
        old, new = read_image(self.original), read_image(Span.of_file(self.path))
        check_host_code(old, new, [], "debug", SONAME, self.folders)
        root = self.path.parent.parent
        joined = link(new, self.path.relative_to(root).as_posix(), installed_in(root))
        assert joined.keys() == old.pointers.keys() - new.pointers.keys() != set()
        for slot, (data, _) in joined.items():
            before = scan.parse(old.bytes_from(old.pointers[slot])).span
            assert before.equals(data.part(0, len(before)))


def detach(host, folder: Path, staying=(), folders=(".",)) -> Detached:
    """Write the host as `host.so` into a new folder, and its device library where it looks."""
    edit, exported = plan(host, staying, folders=folders)
    assert host.why_not_detachable(edit.detach, edit.used) == ""
    folder.mkdir()
    host.write(edit, folder / "host.so")
    (folder / "host.so").chmod(0o755)
    device_folder = folder.joinpath(*folders[-1:])
    device_folder.mkdir(exist_ok=True)
    write_device_library(host, device_folder, exported)
    return Detached(host.data, folder / "host.so", folders)
