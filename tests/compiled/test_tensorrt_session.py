"""The TensorRT session, against a stand-in whose own interface is checked against the real one."""

import inspect
import random
import re

import pytest

from draftgate.base.errors import SetupError
from draftgate.bench.arrivals import mixed_settings
from draftgate.model.stored import open_checkpoint
from draftgate.runners.compiled.interface import UPDATED, OptimizationProfile, cache_names
from draftgate.runners.compiled.tensorrt_library import TensorRT
from draftgate_build.graph import build_graph
from tests.compiled.conformance import Conformance
from tests.support import engines, tiny
from tests.support import tensorrt_stand_in as stand_in
from tests.support.script import ask, drain, submit


class TestOnTheStandIn(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, make_model, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            stand_in.install(patch)
            model = make_model(**engines.ARCHITECTURES["qwen3"])
            yield engines.subject(tmp_path_factory.mktemp("subject"), model, "tensorrt", "float16")


@pytest.fixture
def record(monkeypatch, make_model, tmp_path):
    made = stand_in.install(monkeypatch)
    model = make_model(max_position_embeddings=700)
    engines.build(tmp_path, model, model, runtime="tensorrt", dtype="float16", max_batch_size=3)
    made.load = lambda **options: tiny.engine(
        None, None, runtime="tensorrt", engines=tmp_path, max_draft_tokens=4, **options
    )
    return made


@pytest.mark.parametrize("eager", [False, True])
def test_every_context_is_made_at_load(record, eager):
    engine, chance = record.load(eager=eager), random.Random(0)
    at_load = len(record.contexts)
    # Slots, widths and lengths; each model's one for prefill; and the shapes that only the probe has.
    assert at_load <= 3 * 4 * 2 + 3 * 2 * 2 + 2 + 4
    assert any(each._captured for each in record.contexts) != eager
    record.executed.clear()
    for length in (3, 500, 20, 600, 9, 2, 508, 4):
        submit(engine, tiny.prompt(length), **mixed_settings(chance, engine.admission, 12))
    drain(engine)
    assert (len(record.contexts), engine.failures_in_a_row) == (at_load, 0)
    assert {each._profile for each in record.executed} == set(OptimizationProfile)
    assert {each._sizes["length"] for each in record.executed} >= {512, 704}


def test_contexts_share_their_kernels_and_those_that_are_captured_wait_for_them(record):
    record.load()
    assert len({each._config._cache for each in record.contexts}) == 2
    for each in record.contexts:
        strategy = each._config.dynamic_shapes_kernel_specialization_strategy
        assert strategy.name == (
            "LAZY" if each._profile is OptimizationProfile.PREFILL else "EAGER"
        )


def test_a_plan_that_copies_its_cache_serves_with_a_warning(record, caplog):
    engine = record.load()
    assert not engine.pair.fallbacks
    record.aliases = False
    copying = record.load()
    assert "copies 0.keys" in copying.pair.fallbacks["in_place_cache"]
    assert "without in_place_cache" in caplog.text
    assert ask(copying, [4, 5], max_tokens=9).ids == ask(engine, [4, 5], max_tokens=9).ids


def test_a_shape_that_the_plan_refuses_stops_the_start_by_name(record):
    record.ranges = record.ranges.model_copy(update={"max_batch_size": 2})
    with pytest.raises(SetupError, match="could not take the shape of tokens"):
        record.load()


@pytest.mark.parametrize("name", ["Runtime", "IRuntimeConfig", "ICudaEngine", "IExecutionContext"])
def test_the_stand_in_has_only_what_tensorrt_documents(name):
    real = getattr(TensorRT.find().api, name)
    for member, ours in vars(getattr(stand_in, name)).items():
        if member.startswith("_"):
            continue
        theirs = getattr(real, member)
        if callable(ours):
            signatures = re.findall(rf"{member}\((self: .*)\) ->", theirs.__doc__)
            names = [re.findall(r"(?:^|, )(\w+): ", each) for each in signatures]
            assert list(inspect.signature(ours).parameters) in names, member


def test_tensorrt_reads_each_cache_write_as_its_update_in_place(make_model):
    tensorrt = TensorRT.find()
    api, shape = tensorrt.api, open_checkpoint(make_model()).architecture
    builder = api.Builder(tensorrt.logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, tensorrt.logger)
    assert parser.parse(build_graph(shape, "float16", 80, None).SerializeToString())
    layers = map(network.get_layer, range(network.num_layers))
    updates = {
        each.get_input(0).name: each.get_output(0).name
        for each in layers
        if each.type == api.LayerType.KV_CACHE_UPDATE
    }
    assert updates == {name: name + UPDATED for name in cache_names(shape)}
