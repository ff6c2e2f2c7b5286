import pytest
from support.hosts import host_opener


@pytest.fixture(scope="module")
def host_of():
    with host_opener() as opener:
        yield opener
