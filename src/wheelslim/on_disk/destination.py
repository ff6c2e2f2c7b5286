"""The destination of libraries that stay files of their own."""

from __future__ import annotations

from collections.abc import Mapping

from wheelslim.options.model import Effort
from wheelslim.packing.model import Build, Content, Destination, Package
from wheelslim.plan.model import LibraryPlan
from wheelslim.plan.removals import removals


class _Tree(Package):
    """Files that lie on disk one by one, and so have no pieces."""

    @property
    def size(self) -> int:
        return self.installed_size


class DiskDestination(Destination):
    """A folder or a single file. Bytes cost what they take on disk."""

    def growth(
        self, libraries: Mapping[LibraryPlan, Content], effort: Effort
    ) -> Mapping[LibraryPlan, int]:
        return {plan: len(new.data) - len(plan.library.data) for plan, new in libraries.items()}

    def pack(self, build: Build) -> Package:
        source, removed = build.plan.inventory.source, removals(build.plan).names
        sizes = {name: file.size for name, file in source.files.items()}
        for plan, rewritten in build.rewritten.items():
            sizes |= {n: len(rewritten.content.data) for n in plan.names if n not in removed}
        total = sum(size for name, size in sizes.items() if name not in removed)
        changed = bool(build.rewritten or removed)
        return _Tree(build, source.path.name, (), total, sizes, {}, changed, (), removed)
