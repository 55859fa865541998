"""One Triton for every test that needs no special server."""

import pytest

from tests.support import tiny

CONTEXT = 50_000  # long enough for a request to outlast any test


@pytest.fixture(scope="session")
def shared_models(make_model, tmp_path_factory):
    target = make_model(max_position_embeddings=CONTEXT)
    return {
        "draft": make_model(max_position_embeddings=CONTEXT, noise=0.03),
        "target": target,
        "pivot_head": tiny.save_head(tmp_path_factory.mktemp("head") / "head.safetensors", target),
        "min_strict_tokens": 4,
        "max_batch_size": 2,
        "max_queue": 3,
    }


@pytest.fixture(scope="session")
def shared_server(shared_models):
    from tests.support.triton import serving  # which needs tritonclient

    with serving(**shared_models) as running:
        yield running
