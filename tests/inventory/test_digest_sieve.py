import hashlib
import random

import pytest

from wheelslim.inventory.digest_search import DigestSearch


@pytest.mark.parametrize("with_numpy", [False, True])
def test_a_digest_is_found_wherever_it_lies(with_numpy):
    digests = [(name, hashlib.md5(name.encode()).digest()) for name in ("one", "other")]
    search = DigestSearch(digests, with_numpy)
    noise, digest = random.Random(0).randbytes(64), hashlib.md5(b"one")
    for form in (digest.digest(), digest.hexdigest().encode()):
        for start in range(len(noise) + 1):
            data = noise[:start] + form + noise[start:]
            assert search.owners_in([data[:37], data[37:]]) == {"one"}
    assert search.owners_in([b"", noise]) == set()
