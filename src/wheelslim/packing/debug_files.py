"""Save the host debug info that a build stripped, for --debug-dir."""

from __future__ import annotations

from pathlib import Path

from wheelslim.formats.elf.debug_file import debug_file_name, write_debug_file
from wheelslim.formats.elf.library import Elf
from wheelslim.packing.model import Build
from wheelslim.publish import Staging
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace


def stage_debug_files(
    build: Build, folder: Path, staged: Staging, workspace: Workspace
) -> list[str]:
    """Stage a file for each stripped library. Returns warnings."""
    warnings = []
    for plan, rewritten in build.rewritten.items():
        host = plan.library.host
        if not rewritten.outcome.stripped or not host:
            continue
        if host.build_id:
            path = folder / debug_file_name(host.build_id)
        else:
            path = folder / f"{build.plan.inventory.digests[plan.name].hex()[:16]}.debug"
            warnings.append(
                f"{plan.name} has no build id, so gdb will not find its debug info by itself: "
                f"load {path} with symbol-file, or link with -Wl,--build-id"
            )
        # Symbols alone must not replace the debug info that an earlier run saved.
        outdone = not host.strippable("debug") and path.exists()
        if path not in staged.files and not outdone:
            content = host.data  # a debugger takes a whole PE file for its own debug file
            if isinstance(host, Elf):
                write_debug_file(host, scratch := workspace.new_path())
                content = Span.of_file(scratch)
            staged.add(path, content.chunks())
    return warnings
