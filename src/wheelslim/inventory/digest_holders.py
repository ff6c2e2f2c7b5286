"""Find the members that contain a digest of one of the input's libraries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from wheelslim.inventory.digest_search import USUAL_ALGORITHMS, Searched, search
from wheelslim.inventory.library import Library
from wheelslim.packages.base import Source
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import digest_with, joined
from wheelslim.support.workers import Workers

_WORTH_IMPORTING_NUMPY = 12 * MIB


def find_digest_holders(
    source: Source, libraries: Sequence[Library], sha256s: Mapping[str, bytes], workers: Workers
) -> Iterator[tuple[Library, str]]:
    """Yield (library, member) wherever a member contains a digest of an editable library.

    The first search is for the usual hash algorithms. If a member mentions a rarer one, such as
    BLAKE2, a second search follows.
    """
    editable = [library for library in libraries if library.is_editable]
    files = _files_to_search(source, libraries, editable)
    if not files:
        return
    sizes = {file: source.files[name].size for name, file in files.items()}
    with_numpy = sum(sizes.values()) > _WORTH_IMPORTING_NUMPY
    mentioned_algorithms: set[str] = set()

    def search_for(algorithms: Sequence[str]) -> Iterator[tuple[Library, str]]:
        by_digest = _libraries_by_digest(editable, algorithms, sha256s, workers)
        task = partial(search, frozenset(by_digest), with_numpy)
        results = workers.map(
            "scan", task, list(files.values()), lambda file: sizes[file] // 1024, picklable=True
        )
        for name, found in zip(files, results, strict=True):
            mentioned_algorithms.update(found.algorithms)
            for digest in found.digests:
                yield by_digest[digest], name

    yield from search_for(USUAL_ALGORITHMS)
    if mentioned_algorithms:
        yield from search_for(sorted(mentioned_algorithms))


def _files_to_search(
    source: Source, libraries: Sequence[Library], editable: Sequence[Library]
) -> dict[str, Searched]:
    """Return the members that could contain a digest of a library, by name."""
    library_by_name = {name: library for library in libraries for name in library.names}
    files = {}
    for name in source.files:
        if name in source.records:  # an edit updates these
            continue
        library = library_by_name.get(name)
        if library is None:
            files[name] = Searched(source.reader(name), name)
            continue
        # A library cannot contain its own digest, and its copies need no second search.
        if name == library.name and any(other is not library for other in editable):
            files[name] = Searched(joined(library.host_parts()).chunks)
    return files


def _libraries_by_digest(
    libraries: Sequence[Library],
    algorithms: Sequence[str],
    sha256s: Mapping[str, bytes],
    workers: Workers,
) -> dict[bytes, Library]:
    """Hash each library with each algorithm, and map every digest to its library."""
    to_compute = [algorithm for algorithm in algorithms if algorithm != "sha256"]
    pairs = [(library, algorithm) for library in libraries for algorithm in to_compute]
    jobs = [(library.data, algorithm) for library, algorithm in pairs]
    digests = workers.map(
        "scan", digest_with, jobs, lambda job: len(job[0]) // 1024, picklable=True
    )
    by_digest = {digest: library for digest, (library, _) in zip(digests, pairs, strict=True)}
    if "sha256" in algorithms:
        by_digest |= {sha256s[library.name]: library for library in libraries}
    return by_digest
