"""A `.fatbin` file: device code with no host around it."""

from __future__ import annotations

from pathlib import Path

from wheelslim.binary.model import Edit, Host, Outcome, Patched, Region
from wheelslim.support.spans import Span, stream, write_file

BARE = "(file)"


class Bare(Host):
    def __init__(self, data: Span) -> None:
        self.data = data
        self.device_regions = [Region(BARE, 0, len(data))]

    def write(self, edit: Edit, path: Path) -> Outcome:
        size = edit.used.get(self.device_regions[0], len(self.data))
        write_file(path, stream(Patched(self.data, edit.patches).between(0, size)))
        return Outcome()
