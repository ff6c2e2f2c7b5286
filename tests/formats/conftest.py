import pytest
from support import hosts


@pytest.fixture(scope="module")
def host_of():
    return hosts.host_of
