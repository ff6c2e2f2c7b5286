"""Build, verify and replace libraries one by one, so that little scratch space is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from shutil import copymode
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.on_disk.destination import DiskDestination
from wheelslim.on_disk.replacing import Replacement, replacing
from wheelslim.options.model import Options
from wheelslim.packages.base import DiskSource
from wheelslim.packages.folder.records import FileState
from wheelslim.packing.builder import Builder
from wheelslim.packing.debug_files import stage_debug_files
from wheelslim.packing.model import Build, BuiltLibrary, SetbackError
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.refusals import refuse_malformed
from wheelslim.plan.removals import removals
from wheelslim.publish import Staging, staging
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import open_workspace
from wheelslim.verification import library_request
from wheelslim.verify.libraries import LibraryProof, LibraryVerifier
from wheelslim.verify.request import LibraryEdit


class _Ready(NamedTuple):
    """A built library, whose files have temporary names."""

    built: BuiltLibrary
    edit: LibraryEdit
    replacements: Sequence[Replacement]
    staged: Staging  # debug files, and the output of -w
    cleanup: ExitStack


class _NeedsNeighboursError(Exception):
    """The verifier asked for the other libraries, which have yet to take their final form."""


class LibrarySlimmer:
    """Carries out the plan for a source on disk."""

    def __init__(
        self,
        source: DiskSource,
        plan: Plan,
        output: Path | None,
        options: Options,
        workers: Workers,
    ) -> None:
        self._source, self._plan, self._output = source, plan, output
        self._options, self._workers = options, workers
        self._removed = removals(plan).names
        self._built = {library: BuiltLibrary(library, {}) for library in plan.libraries}
        self._final = {library: library.library.data for library in plan.libraries}
        self._proofs: list[LibraryProof] = []
        self.replaced: dict[str, FileState] = {}
        self.warnings: list[str] = []

    @property
    def proof(self) -> Verification:
        """What has been verified so far."""
        totals = LibraryProof(*map(sum, zip(*self._proofs, strict=True)))
        return Verification(0, len(self.replaced), *totals)

    def slim_all(self) -> Build:
        """Slim every library. The result's new contents have sizes, but can no longer be read."""
        with ExitStack() as cleanup:
            waiting: dict[LibraryPlan, _Ready] = {}
            for library in filter(self._may_change, self._plan.libraries):
                ready = self._prepare(library, cleanup)
                try:
                    self._finish({library: ready}, _refuse_neighbours)
                except _NeedsNeighboursError:
                    waiting[library] = ready
            self._finish_together(waiting, cleanup)
        plans = tuple(built.plan for built in self._built.values())
        return Build(replace(self._plan, libraries=plans), tuple(self._built.values()))

    def _may_change(self, plan: LibraryPlan) -> bool:
        has_work = plan.library.containers or plan.library.strippable(plan.options.strip)
        return bool(self._output or (has_work and not plan.left_alone and self._names(plan)))

    def _names(self, plan: LibraryPlan) -> list[str]:
        return [name for name in plan.names if name not in self._removed]

    def _finish_together(self, waiting: dict[LibraryPlan, _Ready], cleanup: ExitStack) -> None:
        """Twins with CUB's empty kernel go from all libraries or from none, and so go last."""
        if not waiting:
            return
        others = [own for own in self._final if own not in waiting and self._names(own)]
        if all(self._built[own].plan is own for own in others if own.library.containers):
            self._finish(waiting, lambda: [self._final[own] for own in others])
            return
        # A library defeated its build, so it holds code that the plan took for gone.
        slimming = self._plan.slimming.with_defaults(keep_twins=True)
        for library, ready in waiting.items():
            ready.cleanup.close()
            alone = replace(self._plan.inventory, libraries=(library.library,))
            plans = make_plan(alone, slimming, setbacks=self._plan.setbacks).libraries
            plain = next(own for own in plans if library.name in own.names)
            self._finish({library: self._prepare(plain, cleanup)}, tuple)

    def _prepare(self, library: LibraryPlan, outer: ExitStack) -> _Ready:
        cleanup, options = outer.enter_context(ExitStack()), self._options
        workspace = cleanup.enter_context(open_workspace(options.jobs, self._workers.progress))
        plan = replace(self._plan, libraries=(library,))
        try:
            build = Builder(workspace, options.cache_dir).build(plan, DiskDestination())
        except SetbackError as error:
            reason = error.setbacks[library.name]
            library = replace(library, after=library.before, left_alone=reason)
            refuse_malformed(plan := replace(plan, libraries=(library,)))
            build = Build(plan, (BuiltLibrary(library, {}),))
        (built,) = build.libraries
        old = library.library.data
        new = built.rewritten.content.data if built.rewritten else old
        staged, replacements = cleanup.enter_context(staging()), []
        if not options.output.dry_run:
            if folder := options.output.debug_dir:
                self.warnings += stage_debug_files(build, folder, staged, workspace)
            if self._output:
                copymode(self._source.path, written := staged.add(self._output, new.chunks()))
                new = Span.of_file(written)
            elif built.rewritten:
                replacements = self._write_beside(library, new, cleanup)
                new = Span.of_file(replacements[0].path)
        request = library_request(self._plan, library.name)
        request = replace(request, excluded=bool(library.left_alone))
        return _Ready(
            built, LibraryEdit(library.name, old, new, request), replacements, staged, cleanup
        )

    def _write_beside(self, plan: LibraryPlan, new: Span, cleanup: ExitStack) -> list[Replacement]:
        source = self._source
        return [
            cleanup.enter_context(
                replacing([source.root / n for n in names], source.status(names[0]), new.chunks())
            )
            for names in source.link_groups(self._names(plan))
        ]

    def _finish(
        self, libraries: dict[LibraryPlan, _Ready], neighbours: Callable[[], Sequence[Span]]
    ) -> None:
        """Verify these libraries, and give them their names."""
        try:
            edits = [ready.edit for ready in libraries.values()]
            proofs = LibraryVerifier(self._workers).verify(edits, neighbours)
            for _, edit, replacements, *_ in libraries.values():
                if not all(edit.new.equals(Span.of_file(copy.path)) for copy in replacements[1:]):
                    raise VerificationError("its copies differ", member=edit.name)
        except VerificationError as error:
            error.message = f"verification failed: {error.message}"
            error.hint = "It was not replaced. --exclude leaves a file as it is."
            raise
        for library, ready in libraries.items():
            self._remember_coverage(ready.built)
            self._publish(library, ready)
        self._proofs += proofs

    def _remember_coverage(self, built: BuiltLibrary) -> None:
        """Judging a GPU's service may read slices, which the report cannot once they are gone."""
        plan = built.plan
        lists = (plan.options.arch, plan.options.require, self._plan.slimming.defaults.arch)
        named = {gpu for specs in lists for spec in specs for gpu in (spec.gpu, *spec.gpus)}
        for gpu in (*self._plan.inventory.gpus, *named):
            for code in (plan.before, plan.after, built.code):
                code.services(gpu)

    def _publish(self, library: LibraryPlan, ready: _Ready) -> None:
        ready.staged.commit()
        for replacement in ready.replacements:
            replacement.commit()
        self._built[library] = ready.built
        if rewritten := ready.built.rewritten:
            names, content = self._names(library), rewritten.content
            self.replaced |= dict.fromkeys(names, FileState(content.digest, len(content.data)))
            if ready.replacements:
                self._final[library] = Span.of_file(self._source.root / names[0])
            else:
                del self._final[library]  # a dry run keeps no file that could be a neighbour
        ready.cleanup.close()


def _refuse_neighbours() -> Sequence[Span]:
    raise _NeedsNeighboursError
