import hashlib
import random

import pytest

from wheelslim.inventory.digest_search import DigestSearch, FileDigests
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers


@pytest.mark.parametrize("with_numpy", [False, True])
def test_a_digest_is_found_wherever_it_lies(with_numpy):
    files = {name: Span.of_bytes(name.encode()) for name in ("one", "other")}
    search = DigestSearch(files, FileDigests(), ["md5"], Workers(1), with_numpy)
    noise, digest = random.Random(0).randbytes(64), hashlib.md5(b"one")
    for form in (digest.digest(), digest.hexdigest().encode()):
        for start in range(len(noise) + 1):
            data = noise[:start] + form + noise[start:]
            assert search.owners_in([data[:37], data[37:]]) == {"one"}
    assert search.owners_in([b"", noise]) == set()
