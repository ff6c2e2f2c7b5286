"""Deflate streams that are joined from chunks, read back with the standard library's zlib."""

import random
import zlib

import deflate
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wheelslim.packages.wheel import deflater
from wheelslim.packages.wheel.open_stream import reopened
from wheelslim.support.spans import Span


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def words(size, seed=0):
    chance = random.Random(seed)
    vocabulary = [chance.randbytes(chance.randint(2, 9)) for _ in range(300)]
    return b"".join(chance.choices(vocabulary, k=size // 2))[:size]


def finished(content, level=7):
    return bytes(deflate.deflate_compress(content, level))


def inflated(stream):
    inflater = zlib.decompressobj(-15)
    content = inflater.decompress(stream)
    assert inflater.eof and not inflater.unused_data
    return content


@pytest.mark.parametrize("level", [5, 7, 12])
@pytest.mark.parametrize(
    "content",
    [
        words(20_000),
        words(900_000),
        noise(700_000),
        words(400_000) + noise(200_000),
        noise(400_000) + words(100_000),
        noise(100_000) + finished(words(50_000)),
    ],
    ids=["one block", "many", "stored", "stored last", "coded last", "ends with a stream"],
)
def test_another_stream_can_follow_a_reopened_one(content, level):
    stream = finished(content, level)
    opened = reopened(stream, content)
    assert inflated(opened + finished(b"more")) == content + b"more"
    assert len(opened) <= len(stream) + 5


def test_a_stream_may_end_at_any_bit():
    lengths = set()
    for size in range(10_000, 10_040):
        content = words(size)
        opened = reopened(finished(content), content)
        assert inflated(opened + finished(b"")) == content
        lengths.add(len(opened) - len(finished(content)))
    assert lengths == {4, 5}


def test_an_edit_that_gives_other_content_is_not_taken():
    content = words(20_000)
    assert reopened(finished(content), content[:-1] + bytes([content[-1] ^ 1])) is None


RUNS = st.tuples(st.sampled_from([words, noise, bytes]), st.integers(0, 60_000))


@settings(max_examples=40, deadline=None)
@given(st.lists(RUNS, max_size=5), st.integers(3_000, 100_000), st.integers(1, 70_000))
def test_any_content_in_any_chunks_is_one_stream(runs, length, chunk):
    content = b"".join(make(size) for make, size in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deflater, "CHUNK_SIZE", length)
        chunks = deflater.in_chunks(Span.of_bytes(content), 7)
    parts = [deflater.deflated(data.read(), is_last, 7) for data, is_last, _ in chunks]
    stream = Span.of_parts(list(map(Span.of_bytes, parts)))
    assert inflated(b"".join(stream.chunks(chunk))) == content
