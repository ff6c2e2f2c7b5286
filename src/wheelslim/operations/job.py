"""What `repair` and `split` share: read one wheel, then verify and publish those made from it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from wheelslim.binary.debug_file import debug_file_name, write_debug_file
from wheelslim.binary.elf import Elf
from wheelslim.core.inventory import read_wheel
from wheelslim.core.options import Options
from wheelslim.core.pack import Packed, Packer
from wheelslim.core.publish import Staging, staging
from wheelslim.core.report import RepairReport, make_report
from wheelslim.core.savings import Attribution
from wheelslim.core.verify_request import input_wheel, wheel_request
from wheelslim.core.workspace import open_workspace
from wheelslim.errors import InputError, concerning
from wheelslim.operations.auditwheel import run_auditwheel
from wheelslim.support.spans import Span, stream, write_file
from wheelslim.support.workers import Progress
from wheelslim.verify.verifier import Verifier


@contextmanager
def open_job(wheel: Path, options: Options, progress: Progress | None) -> Iterator[Packer]:
    with concerning(wheel), open_workspace(options.jobs, progress) as workspace:
        if options.auditwheel_args and not options.auditwheel:
            raise InputError("--auditwheel-args needs --auditwheel")
        source = run_auditwheel(wheel, options, workspace) if options.auditwheel else wheel
        yield Packer(read_wheel(source, workspace), workspace)


def refuse_overwrite(wheel: Path, output: Path, hint: str) -> None:
    # Resolved, since "missing/.." leads nowhere until its folders have been made.
    real = Path(os.path.realpath(output))
    if real.exists() and wheel.exists() and real.samefile(wheel):
        raise InputError(f"the output {output} would overwrite the input", hint=hint)


def deliver(
    wheel: Path,
    packer: Packer,
    outputs: Sequence[tuple[Path, Packed]],
    extras: Mapping[Path, Callable[[], bytes]] | None = None,
) -> list[RepairReport]:
    """Write and verify each wheel under a temporary name, then name them all."""
    workspace = packer.workspace
    verifier = Verifier(input_wheel(packer.inventory), workspace.workers, workspace.new_path)
    encoder = packer.builder.encoder
    attribution = Attribution(encoder, workspace.workers)
    dry_run = outputs[0][1].plan.options.dry_run
    reports = []
    with staging() as staged:
        for output, packed in outputs:
            if dry_run:
                write_file(path := workspace.new_path(), stream(packed.pieces))
            else:
                path = staged.add(output, stream(packed.pieces))
            proof = verifier.verify(path, wheel_request(packed))
            savings = attribution.savings(packed)
            report = make_report(wheel, output, packed, encoder, proof, savings)
            warnings = () if dry_run else _save_debug_info(packed, packer, staged)
            reports.append(replace(report, warnings=(*report.warnings, *warnings)))
        if not dry_run:
            for path, content in (extras or {}).items():
                staged.add(path, [content()])  # read late, so that another run is merged too
            workspace.inputs.close()  # Windows cannot replace a file that is open
            workspace.workers.progress("publish", 0, 1)
            staged.commit()
    return reports


def _save_debug_info(packed: Packed, packer: Packer, staged: Staging) -> list[str]:
    folder, warnings = packed.plan.options.debug_dir, []
    for plan, rewritten in packed.rewritten.items():
        host = plan.library.host
        if not folder or not rewritten.outcome.stripped or not isinstance(host, Elf):
            continue
        name = debug_file_name(host.build_id) if host.build_id else None
        if not name:
            name = Path(f"{packed.plan.inventory.digests[plan.names[0]].hex()[:16]}.debug")
            warnings.append(
                f"{plan.names[0]} has no build id, so gdb will not find its debug info by itself: "
                f"load {folder / name} with symbol-file, or link with -Wl,--build-id"
            )
        # Symbols alone must not replace the debug info that an earlier run saved.
        outdone = not host.strippable("debug") and (folder / name).exists()
        if folder / name not in staged.files and not outdone:
            write_debug_file(host, scratch := packer.workspace.new_path())
            staged.add(folder / name, Span.of_file(scratch).chunks())
    return warnings
