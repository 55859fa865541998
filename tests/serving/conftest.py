import pytest

from tests.support import tiny
from tests.support.triton import eventually


@pytest.fixture
def triton(shared_server):
    yield shared_server
    eventually(shared_server.idle)


@pytest.fixture(scope="package")
def local(shared_models):
    """The same models in this process."""
    return tiny.engine(**shared_models)
