"""A real Triton serves the model repository that the release wrote, with today's code."""

import json

import pytest

from tests.released import surface, usage
from tests.released.serve import serving_repository
from tests.released.stored import COMPUTED, RELEASE, assert_kept, snapshot


@pytest.fixture(scope="module")
def triton():
    with serving_repository(RELEASE / "repository") as running:
        yield running


@pytest.mark.parametrize("model", ["preprocess", "speculator"])
def test_it_is_the_released_repository_that_is_served(triton, model):
    stored = surface.read_config(RELEASE / "repository", model).parameters
    with triton.open(f"models/{model}/config") as response:
        served = json.load(response)["parameters"]
    assert served == {key: {"string_value": each.string_value} for key, each in stored.items()}


def test_tritons_routes_give_the_same_answers(triton):
    assert_kept(snapshot("triton"), usage.through_triton(triton), COMPUTED)


def test_openais_routes_give_the_same_answers(triton):
    released = snapshot("openai")
    del released["refusal"]["body"]["error"]["code"]  # it was null, for want of one
    assert_kept(released, usage.through_openai(triton.openai_port), COMPUTED)


def test_metrics_keep_their_names_and_labels(triton):
    usage.through_triton(triton)
    assert_kept(snapshot("metrics"), usage.metrics(triton))
