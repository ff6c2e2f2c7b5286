"""Split a library's containers into packs by target, with no planner and no change to them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support.detached import SONAME, installed_in, plan
from support.fatbins import make_fatbin
from wheelslim.formats import scan
from wheelslim.formats.joiner.parts import separate, why_inseparable
from wheelslim.formats.joiner.table import group_of
from wheelslim.formats.joiner.writer import Joiner, ReleaseFacts
from wheelslim.support.spans import Span, stream, write_file

ADVICE = "demo: no GPU code is installed; try demo[sm80] or demo[sm90]"
NO_SYS_PATH = "demo: some add-ons were not found, and sys.path cannot be read"
HOST, JOINER, FOLDERS = "demo/host.so", f"demo.device/{SONAME}", ("../demo.device",)


def by_target(separated):
    """Each understood slice has its target for a place."""
    is_whole = why_inseparable(separated.container)
    slices = separated.container.slices
    return separated, [None if is_whole or s.opaque else s.label.split(":")[0] for s in slices]


class JoinerFiles(NamedTuple):
    joiner: list
    packs: dict


def cure_for(group: str) -> str:
    return f"Install {group} again."


def joiner_files(
    host, containers, soname=SONAME, library="demo", nodes=(), default=(), places=None
) -> JoinerFiles:
    """`places` gives some targets another place than that of their own name."""
    placed = []
    for symbol, data in containers.items():
        separated, targets = by_target(separate(symbol, [data]))
        placed.append((separated, [(places or {}).get(target, target) for target in targets]))
    groups = {group_of(place) for _, held in placed for place in held if place} | {"unused"}
    cures = {group: cure_for(group) for group in sorted(groups)}
    release = ReleaseFacts(
        "demo.device", "demo_device_", cures, default, ADVICE, NO_SYS_PATH, nodes
    )
    joiner = Joiner(host, library, placed, release)
    return JoinerFiles(joiner.write(soname), joiner.packs)


def narrowed(data: bytes, places) -> bytes:
    """The container as repair writes it with only these targets."""
    container = scan.parse(Span.of_bytes(data))
    assigned = zip(container.slices, by_target(separate("", [data]))[1], strict=True)
    kept = [slice_ for slice_, place in assigned if place in (None, *places)]
    if container.vendor == "nvidia" and not kept:
        return make_fatbin([])
    writer = scan.writer_for(container)
    encoded = [writer.encode(batch, None) for batch in container.batches(kept)]
    return b"".join(stream(writer.assemble(encoded)))


def digests(containers: dict[str, bytes]) -> dict[str, str]:
    return {symbol: hashlib.sha256(data).hexdigest() for symbol, data in containers.items()}


@dataclass
class Installation:
    """A joiner and its stand-ins in a folder, with the packs of some places."""

    root: Path
    files: JoinerFiles
    containers: dict[str, bytes]

    @classmethod
    def of(cls, host, root: Path, containers: dict[str, bytes], **options):
        result = cls(root, joiner_files(host, containers, **options), containers)
        result.write(options.get("soname", SONAME), result.files.joiner)
        for pack in result.files.packs.values():
            result.write(pack.stand_in_path, pack.stand_in)
        return result.with_places(*result.files.packs)

    @classmethod
    def of_host(cls, host, root: Path, **options):
        """With the host too, detached from its wrapped containers."""
        edit, exported = plan(host, folders=FOLDERS)
        (root / HOST).parent.mkdir(parents=True)
        host.write(edit, root / HOST)
        containers = {each.symbol: b"".join(stream(each.pieces)) for each in exported}
        return cls.of(host, root, containers, **options)

    def path(self, name: str) -> Path:
        return (self.root / JOINER).parent / name

    def pack(self, place: str) -> Path:
        return self.path(self.files.packs[place].path)

    def write(self, name: str, pieces) -> None:
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        write_file(self.path(name), stream(pieces))

    def with_places(self, *places: str):
        for place, pack in self.files.packs.items():
            self.pack(place).unlink(missing_ok=True)
            if place in places:
                self.write(pack.path, pack.pieces)
        return self

    def move_pack(self, place: str, site) -> Path:
        """Install a pack in another folder of packages instead. Returns its new path."""
        path = Path(site, "demo.device", self.files.packs[place].path).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        return self.pack(place).rename(path)

    def installed(self) -> dict[str, Span]:
        return installed_in(self.root)

    def expected(self, *places: str) -> dict[str, bytes]:
        return {symbol: narrowed(data, places) for symbol, data in self.containers.items()}
