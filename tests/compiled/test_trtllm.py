"""The TensorRT-LLM route, against a stand-in in an environment of its own, and the real one."""

import contextlib
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from draftgate.base.errors import GenerationError, SetupError
from draftgate.base.progress import silent
from draftgate.runners.compiled import trtllm_library
from draftgate.runners.compiled.manifest import Manifest
from draftgate.runners.compiled.trtllm_library import PYTHON_VARIABLE, GpuInfo
from draftgate.runners.protocol import ReturnLogits
from draftgate_build import trtllm_convert
from draftgate_build.build import Build
from draftgate_build.options import BuildOptions
from tests.compiled.conformance import ROWS, Conformance, Driver, Subject
from tests.support import tiny
from tests.support import trtllm_stand_in as stand_in
from tests.support.script import ask

GPU = GpuInfo("Stand-in (sm_90)", (9, 0), free_bytes=2**30, onward=2)
# Not the default, which a converter that lost it would fall back on.
ROPE = {"rope_type": "default", "rope_theta": 500.0}


def plan(model, out, **changes):
    settings = {"draft": model, "target": model, "runtime": "trtllm", "device": "cpu"}
    return Build(BuildOptions(**settings | {"max_batch_size": ROWS} | changes), out)


def load(model, engines, **changes):
    return tiny.engine(model, model, runtime="trtllm", engines=engines, **changes)


def close(engine):
    for runner in (engine.pair.draft, engine.pair.target):
        runner.executor.close()


def recorded(events, kind):
    lines = events.read_text().splitlines() if events.exists() else []
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def use_gpu(patch, **changes):
    patch.setattr(trtllm_library, "inspect_gpu", lambda device: GPU._replace(**changes))


@contextlib.contextmanager
def standing_in(python, events):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PYTHON_VARIABLE, python)
        patch.setenv("STAND_IN_EVENTS", str(events))
        use_gpu(patch)
        yield


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return stand_in.install(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def events(python, tmp_path):
    """Puts the stand-in in place, and gives its record."""
    with standing_in(python, tmp_path / "events"):
        yield tmp_path / "events"


@pytest.fixture(scope="module")
def model(make_model):
    """With an odd number of head rows, which two ranks pad."""
    return make_model(vocab_size=65, tokens=65, rope_parameters=ROPE)


@pytest.fixture(scope="module")
def engines(python, model, tmp_path_factory):
    out = tmp_path_factory.mktemp("engines")
    with standing_in(python, tmp_path_factory.mktemp("record") / "events"):
        plan(model, out, tensor_parallel=2).run(silent)
    return out


class TestStandIn(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def record(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("record") / "events"

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, python, model, engines, record):
        with standing_in(python, record):
            engine = load(model, engines, prefix_reuse=False)
        yield Subject(engine, model)
        close(engine)

    def test_the_draft_shares_the_targets_first_gpu_and_cache_size(self, subject, record):
        draft, target = recorded(record, "load")
        assert (draft["devices"], target["devices"]) == ([0], [0, 1])
        assert draft["tokens"] == target["tokens"] >= ROWS * 64

    @pytest.mark.parametrize("count", [1, 17])
    def test_the_very_last_position(self, target_driver, count):
        target_driver.feed(ReturnLogits.NONE, {0: tiny.prompt(64 - count)})
        target_driver.feed(ReturnLogits.ALL, {0: tiny.prompt(count, 1)})

    @pytest.mark.parametrize(("agreed", "requests"), [(4, [1]), (2, [1, 2]), (0, [1, 4])])
    def test_only_the_logits_that_it_withholds_are_asked_for_again(
        self, target_driver, record, agreed, requests
    ):
        tokens = [5]
        for position in range(4):
            logits = target_driver.model(torch.tensor([tokens])).logits[0, -1]
            tokens.append(int(logits.argmax() if position < agreed else logits.argmin()))
        before = len(recorded(record, "enqueue"))
        target_driver.feed(ReturnLogits.ALL, {0: tokens})
        assert [len(each["salts"]) for each in recorded(record, "enqueue")[before:]] == requests

    def test_an_end_of_sequence_among_the_drafts_cuts_nothing_short(self, target_driver):
        target_driver.feed(ReturnLogits.ALL, {0: [5, tiny.EOS, 6, tiny.EOS, 7]})

    def test_rows_go_together_and_each_sequence_keeps_a_salt_of_its_own(self, subject, record):
        driver = Driver(subject, "target")
        driver.feed(ReturnLogits.NONE, {0: [5, 6], 1: [5, 6]})
        driver.roll_back(1, 0)
        driver.feed(ReturnLogits.ALL, {0: [7], 1: [5]})
        (first, second), (kept, fresh) = (e["salts"] for e in recorded(record, "enqueue")[-2:])
        assert first == kept
        assert len({first, second, fresh}) == 3

    @pytest.mark.parametrize(
        ("token", "message"),
        [(stand_in.REFUSED_TOKEN, "was refused"), (stand_in.SHORT_TOKEN, "for 3 positions")],
    )
    def test_a_failed_row_fails_its_pass_and_not_the_next(self, subject, token, message):
        with pytest.raises(GenerationError, match=message):
            Driver(subject, "target").feed(ReturnLogits.ALL, {0: [5], 1: [token, 6, 7], 2: [8]})
        Driver(subject, "target").feed(ReturnLogits.ALL, {0: [9, 10], 1: [11]})

    def test_bytes_read_are_one_gpus(self, subject):
        parameters = tiny.reference_model(subject.model).num_parameters(exclude_embeddings=True)
        cache = 10 * (2 * 2 * 2 * 8)  # tokens, then keys and values, layers, heads, head size
        assert subject.engine.pair.draft.bytes_read(10) == 2 * (parameters + cache)
        assert subject.engine.pair.target.bytes_read(10) == parameters + cache


@pytest.mark.gpu
class TestRealLibrary(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, make_model, tmp_path_factory):
        try:
            trtllm_library.installation().library()
        except SetupError as error:
            pytest.skip(str(error))
        # Its attention kernels exist for certain head sizes only.
        sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
        model = make_model(**sizes, initializer_range=0.08, rope_parameters=ROPE)
        out = tmp_path_factory.mktemp("engines")
        plan(model, out, device="cuda", dtype="float16").run(silent)
        engine = load(model, out, device="cuda", prefix_reuse=False)
        yield Subject(engine, model, "float16")
        close(engine)


def test_a_head_without_hidden_states_serves_then_a_crash_is_told_and_the_rest_shuts_down(
    events, model, engines, tmp_path
):
    head = tiny.save_head(tmp_path / "head.safetensors", model, layer=None)
    engine = load(model, engines, pivot_head=head)
    assert len(ask(engine, [4, 5], verifier="pad", max_tokens=7, end_id=-1).ids) == 7

    for row in ([stand_in.FATAL_TOKEN], [5]):  # later passes fail too, and do not hang
        with pytest.raises(GenerationError, match=r"(?s)status 9:.*an illegal memory access"):
            Driver(Subject(engine, model), "target").feed(ReturnLogits.ALL, {0: row})
    close(engine)
    assert engine.pair.draft.executor.process.returncode == 0
    assert [event["role"] for event in recorded(events, "shutdown")] == ["draft"]


def test_a_target_that_does_not_load_says_why_and_stops_the_draft(
    events, model, engines, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FAULT", "load target")
    with pytest.raises(SetupError, match=r"(?s)could not load .*target.*out of memory in load"):
        load(model, engines)
    assert [event["role"] for event in recorded(events, "shutdown")] == ["draft"]


def test_a_head_that_needs_hidden_states_is_refused(events, model, engines, tmp_path):
    head = tiny.save_head(tmp_path / "head.safetensors", model, layer=1)
    with pytest.raises(SetupError, match="returns no hidden states"):
        load(model, engines, pivot_head=head)


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("1.3.0rc2", "needs 1.2.x: 1.3 removed trtllm-build"),
        ("1.20.0", "needs 1.2.x"),
        ("1.1.0", "needs 1.2.x: the executor's interface changes"),
        (None, "is not installed"),
    ],
)
def test_another_release_is_refused(events, model, engines, tmp_path, monkeypatch, version, reason):
    monkeypatch.setenv(PYTHON_VARIABLE, stand_in.install(tmp_path / "other", version))
    with pytest.raises(SetupError, match=reason):
        load(model, engines)
    with pytest.raises(SetupError, match=reason):
        plan(model, tmp_path / "out").run(silent)


def test_engines_of_another_patch_release_are_refused(
    events, model, engines, tmp_path, monkeypatch
):
    monkeypatch.setenv(PYTHON_VARIABLE, stand_in.install(tmp_path / "other", "1.2.0"))
    with pytest.raises(
        SetupError, match=r"built with tensorrt-llm 1\.2\.1, and this is .* 1\.2\.0"
    ):
        load(model, engines)


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ({"name": "Other"}, {}, "this machine has Other"),
        ({"onward": 1}, {}, "needs 2 GPUs, and there are 1"),
        ({"free_bytes": 1000}, {}, "need 96 tokens of KV cache, and there is room for 0"),
        ({}, {"kv_cache_tokens": 64}, "need 96 tokens of KV cache, and there is room for 64"),
    ],
)
def test_a_machine_that_cannot_serve(events, model, engines, monkeypatch, gpu, options, reason):
    use_gpu(monkeypatch, **gpu)
    with pytest.raises(SetupError, match=reason):
        load(model, engines, **options)


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ({}, {"draft": "toy-draft", "target": "toy-target"}, "named shape"),
        ({}, {"dtype": "float32"}, "no float32"),
        ({}, {"tensor_parallel": 3}, "does not divide the 4 heads"),
        ({"capability": (7, 5)}, {}, "from sm_80 on"),
        ({"capability": (8, 6)}, {"fp8": True}, "FP8 needs sm_89"),
    ],
)
def test_what_cannot_be_built(events, model, tmp_path, monkeypatch, gpu, options, reason):
    use_gpu(monkeypatch, **gpu)
    with pytest.raises(SetupError, match=reason):
        plan(model, tmp_path / "out", **options).run(silent)
    assert not events.exists()


def test_a_cpu_and_a_missing_interpreter_are_refused(python, model, tmp_path, monkeypatch):
    for interpreter, reason in ((python, "on a GPU only"), (tmp_path / "absent", "cannot run")):
        monkeypatch.setenv(PYTHON_VARIABLE, str(interpreter))
        with pytest.raises(SetupError, match=reason):
            plan(model, tmp_path / "out").run(silent)


def test_a_build_leaves_only_engines_and_quantizes_only_the_target(
    events, model, tmp_path, monkeypatch
):
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    plan(model, Path("out"), tensor_parallel=2, fp8=True).run(silent)
    assert [path.name for path in work.iterdir()] == ["out"]
    for role, ranks, quantization in (("draft", 1, None), ("target", 2, "FP8")):
        folder = work / "out" / role
        files = {"config.json", *(f"rank{rank}.engine" for rank in range(ranks))}
        assert set(Manifest.read(folder).files) == files
        assert {path.name for path in folder.iterdir()} == files | {"manifest.json"}
        assert json.loads((folder / "config.json").read_text())["quant"] == quantization


@pytest.mark.parametrize("step", ["convert", "build"])
def test_a_failing_command_gives_the_end_of_its_log(events, model, tmp_path, monkeypatch, step):
    monkeypatch.setenv("STAND_IN_FAULT", step)
    with pytest.raises(SetupError, match=f"out of memory in {step}") as caught:
        plan(model, tmp_path / "out").run(silent)
    assert "chatter 0\n" not in str(caught.value)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".lock"]


def test_a_dry_run_needs_neither_library_nor_weights(model, tmp_path, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "absent"))
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    lines = plan(str(bare), tmp_path / "out", tensor_parallel=2, fp8=True).describe()
    draft_convert, _, _, target_convert, target_build, _ = map(shlex.split, lines)
    assert draft_convert[-1] == "--tensor-parallel=1"
    assert target_convert[-2:] == ["--tensor-parallel=2", "--fp8"]
    assert target_build[0] == "trtllm-build"
    assert not (tmp_path / "out").exists()


def test_a_shell_can_run_what_a_dry_run_prints(events, model, engines, tmp_path):
    out = tmp_path / "it's $HOME"
    script = "\n".join(plan(model, out, tensor_parallel=2).describe())
    subprocess.run(["sh", "-ec", script], check=True)
    for role in ("draft", "target"):
        assert {path.name for path in (out / role).iterdir()} == set(
            Manifest.read(engines / role).files
        )


def test_the_chosen_gpu_comes_first(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    lines = plan(model, tmp_path, device="cuda:1", dtype="float16").describe()
    assert lines[1].startswith("env CUDA_VISIBLE_DEVICES=5,7,4 ")


def test_staging_suits_transformers_4_and_leaves_out_code_and_stale_weights(tmp_path):
    source, staged = tmp_path / "source", tmp_path / "staged"
    scaling = {"rope_type": "linear", "factor": 2.0}
    files = {
        "config.json": {"auto_map": {}, "rope_parameters": scaling | {"rope_theta": 5.0}},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend"},
        "model.safetensors.index.json": {"weight_map": {"weight": "model-1.safetensors"}},
        "model-1.safetensors": 0,
    }
    for folder in (source, staged):
        folder.mkdir()
    for name, content in (files | {"model.safetensors": 0, "modeling.py": 0}).items():
        (source / name).write_text(json.dumps(content))
    trtllm_convert.stage(source, staged)
    assert {path.name: json.loads(path.read_text()) for path in staged.iterdir()} == files | {
        "config.json": {"rope_theta": 5.0, "rope_scaling": scaling},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
