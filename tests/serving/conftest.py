import pytest

from tests.support import tiny
from tests.support.triton import eventually, serving

CONTEXT = 50_000  # long enough for a request to outlast any test


@pytest.fixture(scope="package")
def models(make_model, tmp_path_factory):
    target = make_model(max_position_embeddings=CONTEXT)
    return {
        "draft": make_model(max_position_embeddings=CONTEXT, noise=0.03),
        "target": target,
        "pivot_head": tiny.save_head(tmp_path_factory.mktemp("head") / "head.safetensors", target),
        "min_strict_tokens": 4,
        "max_batch_size": 2,
        "max_queue": 3,
    }


@pytest.fixture(scope="package")
def server(models):
    with serving(**models) as running:
        yield running


@pytest.fixture
def triton(server):
    yield server
    eventually(server.idle)


@pytest.fixture(scope="package")
def local(models):
    """The same models in this process."""
    return tiny.engine(**models)
