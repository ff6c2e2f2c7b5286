"""Parsing and writing fatbins."""

import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fatbins import make_fatbin, make_slice, slices
from support.synthetic import fatbin_of, patched

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.cuda import fatbin
from wheelslim.formats.cuda.fatbin import FatbinWriter
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions
from wheelslim.packing.encoder import encoding_for
from wheelslim.plan.model import Fate, SlicePlan, allowed_codec
from wheelslim.support.limits import MAX_SLICE_BYTES
from wheelslim.support.spans import Span, stream

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
any_slice = st.builds(
    make_slice,
    st.sampled_from(["sm_52", "sm_80", "sm_90a", "sm_100f", "sm_990", "compute_75", "lto_90"]),
    st.builds(bytes.__mul__, st.binary(min_size=1, max_size=40), st.integers(1, 200)),
    st.sampled_from(["raw", "lz4", "zstd"]),
    flags=st.sampled_from([0, 0, 0, 0x2, 0x10000, 0x40000000]),
)
any_fatbin = st.lists(any_slice, max_size=5).map(make_fatbin)


def rewritten(data, options=None):
    parsed, writer = fatbin.parse(Span.of_bytes(data)), FatbinWriter()
    encoded = []
    for slice_ in parsed.slices:
        codec = options and allowed_codec(LocatedContainer(parsed), slice_, options)
        encoding = encoding_for(SlicePlan(Fate.KEPT, True, codec), "default")
        encoded.append(writer.encode([slice_], encoding))
    return b"".join(
        stream(writer.assemble(writer.undo_unhelpful_compression(parsed.slices, encoded)))
    )


@seeded
@given(any_fatbin)
def test_parse_and_write_round_trip(data):
    assert rewritten(data) == data


@seeded
@given(any_fatbin, st.booleans())
def test_recoding_keeps_contents_and_never_grows(data, zstd):
    result = rewritten(data, LibraryOptions(min_driver=(550,) * zstd))
    (before,), (after,) = slices(data), slices(result)
    assert [(s.target, s.content) for s in after] == [(s.target, s.content) for s in before]
    assert len(result) <= len(data)
    for old, new in zip(before, after, strict=True):
        if not zstd and old.target in ("sm_52", "sm_80", "sm_90a") and old.codec != "zstd":
            assert new.codec != "zstd"


@seeded
@given(any_fatbin, st.data())
def test_a_damaged_fatbin_is_refused_or_survives_unchanged(data, draw):
    offset = draw.draw(st.integers(0, min(len(data), 96) - 1))
    data = patched(data, offset, draw.draw(st.binary(min_size=1, max_size=1)))
    try:
        result = rewritten(data)
    except MalformedError:
        return
    assert data.startswith(result)


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize("claim", [1, 10**9, MAX_SLICE_BYTES + 1, 2**63])
def test_a_claimed_size_is_not_trusted_with_an_allocation(codec, claim):
    piece = patched(make_slice("compute_80", b"x" * 999, codec), 56, struct.pack("<Q", claim))
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError, match="limit" if claim > MAX_SLICE_BYTES else "slice"):
            rewritten(make_fatbin([piece]))
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_search_takes_only_what_validates():
    good = fatbin_of("sm_80")
    data = b"abc" + good[:16] + b"x" * 100 + good + b"def" + good[:-1]
    assert [each.span.read() for each in scan.search(Span.of_bytes(data))] == [good]
