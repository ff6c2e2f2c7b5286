"""Our LZ4 blocks, against another binding of the reference library."""

import lz4.block
import pytest
from support.wheels import fixture

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import decode, encode_lz4

CONTENT = fixture("raw.so")[:40_000]


@pytest.mark.parametrize("level", [3, 6, 12])
def test_blocks_are_as_small_as_those_of_the_reference(level):
    block = encode_lz4(CONTENT, level)
    assert lz4.block.decompress(block, uncompressed_size=len(CONTENT)) == CONTENT
    reference = lz4.block.compress(CONTENT, "high_compression", compression=level, store_size=False)
    assert len(block) <= len(reference) < len(encode_lz4(CONTENT, 0))


@pytest.mark.parametrize(("error", "prefixed"), [(-1, False), (1, False), (0, True)])
def test_a_block_has_to_be_bare_and_of_the_size_claimed(error, prefixed):
    with pytest.raises(MalformedError):
        decode("lz4", lz4.block.compress(CONTENT, store_size=prefixed), len(CONTENT) + error)


def test_a_block_whose_first_bytes_look_like_a_length_is_read():
    content = bytes(2**17)
    block = encode_lz4(content, 6)
    assert int.from_bytes(block[:4], "little") <= len(content)
    assert decode("lz4", block, len(content)) == content
