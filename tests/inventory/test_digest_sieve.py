import hashlib
import random

import pytest

from wheelslim.inventory.digest_search import Searched, search


@pytest.mark.parametrize("with_numpy", [False, True])
def test_a_digest_is_found_wherever_it_lies(with_numpy):
    def found_in(*chunks):
        return search(digests, with_numpy, Searched(lambda: iter(chunks))).digests

    digests = frozenset(hashlib.md5(name).digest() for name in (b"one", b"other"))
    noise, digest = random.Random(0).randbytes(64), hashlib.md5(b"one")
    for form in (digest.digest(), digest.hexdigest().encode()):
        for start in range(len(noise) + 1):
            data = noise[:start] + form + noise[start:]
            assert found_in(data[:37], data[37:]) == {digest.digest()}
    assert found_in(b"", noise) == set()
