"""Strip and compress slices in parallel, and remember the results for later plans.

A *batch* is the slices that are compressed together. In a fatbin that is usually a single slice.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, Encoded, Encoding, Slice, working_memory
from wheelslim.formats.scan import writer_for
from wheelslim.inventory.library import Library
from wheelslim.options.model import LEVELS, Effort
from wheelslim.packing.encode_job import EncodeJob, run_encode_job
from wheelslim.plan.model import LibraryPlan, SlicePlan
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Span, joined, total_size
from wheelslim.support.workspace import Workspace

EncodedBatches = Mapping[tuple[Slice, ...], Encoded]

# A build may have run zstd harder than the default effort does. So in a large library, a sample of
# the zstd slices is recompressed first, and the others only if the sample shrinks.
_WORTH_SAMPLING = 128 * MIB  # of decoded slices
_SLICES_PER_PICK = 6
_SMALLEST_SAMPLE = 8
_LARGEST_SAMPLE = 96
_SMALLEST_GAIN = 0.001


class _ZstdKind(NamedTuple):
    """A kind of zstd slice, defined by whether it is PTX and by the settings to recompress it.

    A few slices of each kind are recompressed first, to see whether the rest are worth the time.
    """

    is_ptx: bool
    encoding: Encoding


class _Task(NamedTuple):
    """Slices that are compressed together, and the settings for encoding them."""

    container: Container
    batch: tuple[Slice, ...]
    encoding: Encoding | None  # None only checks that the batch decodes

    def as_job(self, cache_key: bytes | None) -> EncodeJob:
        zstd_level = self.encoding.zstd_level if self.encoding else 0
        memory = working_memory(self.container, self.batch, zstd_level)
        return EncodeJob(writer_for(self.container), self.batch, self.encoding, cache_key, memory)

    def at_fast_effort(self) -> _Task:
        """Return a copy of the task that recompresses a slice only if its content changes."""
        if not self.encoding:
            return self
        return self._replace(encoding=replace(self.encoding, only_changed=True))

    def zstd_kind(self) -> _ZstdKind | None:
        """If the task recompresses a fatbin's zstd slice, return that slice's kind. Else None."""
        if self.encoding and self.container.codec == "raw" and self.batch[0].codec == "zstd":
            return _ZstdKind(self.batch[0].is_ptx, self.encoding)
        return None

    def identity(self) -> Span | None:
        """Return the settings and input bytes that determine the result, for use as a cache key.

        Return None if the task leaves its slices as they are, which is not worth caching.
        """
        original = writer_for(self.container).origin(self.batch)
        if not (original and self.encoding):
            return None
        # Where the batch was compressed together with other slices, the key says which it keeps.
        bundle_entries = self.container.slices if self.container.codec != "raw" else ()
        kept_entries = [entry in self.batch for entry in bundle_entries]
        kept_members = [slice_.start for slice_ in self.batch if slice_.concatenation]
        settings = repr((self.encoding, kept_entries, kept_members))
        return joined([settings.encode(), original])


def encoding_for(plan: SlicePlan, effort: Effort) -> Encoding | None:
    """Return the settings for encoding a slice with this plan, or None if it keeps its bytes."""
    if not plan.codec:
        return None
    levels = LEVELS[effort]
    return Encoding(
        plan.codec, levels.lz4, levels.zstd, plan.strip_debug, only_changed=effort == "fast"
    )


class Encoder:
    """Strips and compresses the slices that plans keep. Identical slices are encoded only once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workers = workspace.workers
        self._run_job = partial(run_encode_job, scratch=workspace.scratch, cache=workspace.cache)
        self._by_key: dict[bytes, Encoded] = {}
        self._results: dict[_Task, Encoded | MalformedError] = {}

    def encode(
        self, efforts: Mapping[LibraryPlan, Effort]
    ) -> tuple[dict[LibraryPlan, EncodedBatches], dict[LibraryPlan, MalformedError]]:
        """Encode the kept slices of each library, at the effort that `efforts` gives for it.

        Return the encoded batches of each library, and the first error of each malformed library.
        """
        tasks = {plan: list(_tasks(plan, effort)) for plan, effort in efforts.items()}
        to_sample = {plan: tasks[plan] for plan in tasks if efforts[plan] == "default"}
        for plan, kind in self._not_worth_recompressing(to_sample):
            tasks[plan] = [
                task.at_fast_effort() if task.zstd_kind() == kind else task for task in tasks[plan]
            ]
        self._run(chain(*tasks.values()))
        encoded: dict[LibraryPlan, EncodedBatches] = {}
        errors: dict[LibraryPlan, MalformedError] = {}
        for plan in tasks:
            batches = {}
            for task in tasks[plan]:
                result = self._results[task]
                if isinstance(result, Encoded):
                    batches[task.batch] = result
                else:
                    errors.setdefault(plan, result)
            encoded[plan] = batches
        return encoded, errors

    def _not_worth_recompressing(
        self, tasks: Mapping[LibraryPlan, Sequence[_Task]]
    ) -> list[tuple[LibraryPlan, _ZstdKind]]:
        """Return (library, kind of zstd slice) wherever a recompressed sample did not shrink."""
        samples = {}
        for plan in tasks:
            for kind in dict.fromkeys(task.zstd_kind() for task in tasks[plan]):
                if kind and (sample := _sample(plan.library, kind)):
                    samples[plan, kind] = sample
        self._run(chain(*samples.values()))
        return [group for group, sample in samples.items() if not self._has_shrunk(sample)]

    def _has_shrunk(self, sample: Sequence[_Task]) -> bool:
        results = [self._results[task] for task in sample]
        before = sum(task.batch[0].size for task in sample)
        after = sum(total_size(result.pieces) for result in results if isinstance(result, Encoded))
        return after < (1 - _SMALLEST_GAIN) * before

    def _run(self, wanted: Iterable[_Task]) -> None:
        """Run the tasks that have no stored result yet. Identical tasks are run only once."""
        tasks = [task for task in dict.fromkeys(wanted) if task not in self._results]
        keys = self._cache_keys(tasks)
        first_of_each = {keys.get(task, task): task for task in reversed(tasks)}
        self._run_on_workers(first_of_each.values(), keys)
        # An error names an offset, so each copy of a malformed slice is run to get its own error.
        self._run_on_workers([task for task in tasks if task not in self._results], keys)
        for task, key in keys.items():
            if key in self._by_key:
                self._results[task] = self._by_key[key]

    def _cache_keys(self, tasks: Sequence[_Task]) -> dict[_Task, bytes]:
        """Return a hash of the settings and input of each task that is worth caching."""
        identities = {}
        for task in tasks:
            if identity := task.identity():
                identities[task] = identity
        spans = list(identities.values())
        keys = self._workers.map("encode", Span.fingerprint, spans, len, picklable=True)
        return dict(zip(identities, keys, strict=True))

    def _run_on_workers(self, tasks: Iterable[_Task], keys: Mapping[_Task, bytes]) -> None:
        """Run the tasks and store their results, skipping any whose key already has a result."""
        todo = [task for task in tasks if keys.get(task) not in self._by_key]
        jobs = [task.as_job(keys.get(task)) for task in todo]
        results = self._workers.map(
            "encode", self._run_job, jobs, lambda job: job.memory, picklable=True
        )
        for task, result in zip(todo, results, strict=True):
            self._results[task] = result
            if task in keys and isinstance(result, Encoded):
                self._by_key[keys[task]] = result


def _tasks(plan: LibraryPlan, effort: Effort) -> Iterator[_Task]:
    """Yield a task for each batch of slices that a library keeps."""
    if plan.left_alone:
        return
    for located, kept in plan.after.kept.items():
        for batch in located.container.batches(kept):
            encoding = encoding_for(plan.slices[batch[0]], effort) if batch else None
            yield _Task(located.container, batch, encoding)


def _sample(library: Library, kind: _ZstdKind) -> list[_Task]:
    """Return an evenly spread sample of a library's zstd slices, or [] if there are too few.

    The sample may include slices that a plan drops. So the sample is the same for every plan, and a
    slice ends up with the same bytes under every plan.
    """
    tasks = []
    for located, slice_ in library.slices():
        task = _Task(located.container, (slice_,), kind.encoding)
        if not slice_.opaque and task.zstd_kind() == kind:
            tasks.append(task)
    count = min(len(tasks) // _SLICES_PER_PICK, _LARGEST_SAMPLE)
    content_size = sum(task.batch[0].content_size for task in tasks)
    if count < _SMALLEST_SAMPLE or content_size < _WORTH_SAMPLING:
        return []
    # Cut the slices' bytes into `count` equal parts, and pick the slice in the middle of each.
    ends = list(accumulate(task.batch[0].size for task in tasks))
    middles = (ends[-1] * (part + 0.5) / count for part in range(count))
    return [tasks[bisect(ends, middle)] for middle in middles]
