"""Find fixtures, and build and read wheels."""

import base64
import csv
import hashlib
import io
import re
import stat
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from installer.sources import WheelFile
from packaging.tags import parse_tag

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures" / "built"
DEMO_WHEEL = FIXTURES.parent / "demo-1.0-py3-none-linux_x86_64.whl"


def fixture(name: str) -> bytes:
    return (FIXTURES / name).read_bytes()


def make_wheel(
    folder: Path,
    members: Mapping[str, bytes],
    name: str = "demo",
    version: str = "1.0",
    tag: str = "py3-none-linux_x86_64",
    modes: Mapping[str, int] | None = None,
    record: Callable[[str], str] | None = None,
) -> Path:
    """Write a valid wheel into `folder`.

    `members` may replace METADATA or WHEEL, and a name that ends in a slash is a directory entry.
    A mode without a file type is a regular file's. `record` rewrites the text of RECORD.
    """
    stem = f"{re.sub(r'[-_.]+', '_', name)}-{version}"
    info = f"{stem}.dist-info"
    metadata = (
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: A test wheel\n"
        "Description-Content-Type: text/plain\n\nA test wheel.\n"
    )
    wheel = "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: false\n"
    wheel += "".join(f"Tag: {each}\n" for each in sorted(map(str, parse_tag(tag))))
    files = dict(members)
    files.setdefault(f"{info}/METADATA", metadata.encode())
    files.setdefault(f"{info}/WHEEL", wheel.encode())
    text = _record(files, f"{info}/RECORD")
    files[f"{info}/RECORD"] = (record(text) if record else text).encode()

    path = Path(folder) / f"{stem}-{tag}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in files.items():
            is_folder = member.endswith("/")
            mode = (modes or {}).get(member, stat.S_IFDIR | 0o755 if is_folder else 0o644)
            entry = zipfile.ZipInfo(member, (2024, 1, 2, 3, 4, 6))
            entry.create_system = 3
            entry.external_attr = (mode if stat.S_IFMT(mode) else stat.S_IFREG | mode) << 16
            archive.writestr(entry, data, zipfile.ZIP_STORED if is_folder else zipfile.ZIP_DEFLATED)
    return path


def _record(files: Mapping[str, bytes], own_name: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for member, data in files.items():
        if not member.endswith("/"):
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            writer.writerow([member, f"sha256={digest.decode()}", len(data)])
    writer.writerow([own_name, "", ""])
    return text.getvalue()


def members(path: Path) -> dict[str, bytes]:
    """Every entry of the archive, in order."""
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_record_valid(path: Path) -> None:
    with WheelFile.open(path) as wheel:
        wheel.validate_record()
        record = wheel.read_dist_info("RECORD")
    # installer does not notice a listed file that is absent, or a listed directory.
    with zipfile.ZipFile(path) as archive:
        files = {name for name in archive.namelist() if not name.endswith("/")}
    strays = {row[0] for row in csv.reader(io.StringIO(record)) if row} - files
    assert not strays, f"RECORD lists what is not a file of the wheel: {sorted(strays)}"
