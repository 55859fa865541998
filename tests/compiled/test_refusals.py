"""No compiled runner serves unchecked."""

import json
import shlex
import shutil
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import onnx
import pytest

from draftgate.base.errors import SetupError
from draftgate.runners.compiled.manifest import LibraryVersion, Manifest, digest_of
from draftgate.runners.compiled.tensorrt_library import TensorRT
from draftgate_build.cli import app
from tests.support import engines, tiny
from tests.support.commands import invoke


@pytest.fixture(scope="module")
def original(draft, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    engines.build(folder, draft, target, max_model_len=48)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "my engines"))


def load(folder, draft=None, target=None, **options):
    return tiny.engine(draft, target, **{"runtime": "onnx", "engines": folder} | options)


def refusal(folder, **options):
    with pytest.raises(SetupError) as error:
        load(folder, **options)
    return str(error.value)


def edit(folder, **changes):
    for role in ("draft", "target"):
        path = folder / role / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def follow_advice(message):
    name, *arguments = shlex.split(message.partition("Rebuild it: ")[2])
    assert name == "draftgate-build"
    invoke(app, *arguments)


def test_another_checkpoint_is_refused_with_both_and_a_command_that_works(
    folder, make_model, target
):
    other = make_model(seed=5)
    message = refusal(folder, target=other)
    assert f"was built from {target} (" in message
    assert f"not from {other} (" in message
    follow_advice(message)
    load(folder, target=other)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"max_model_len": 60}, "takes 48 tokens, not 60"),
        ({"dtype": "float16"}, "built in float32, not float16"),
        ({"taps": (0,)}, "hidden layer 1, not 0"),
    ],
)
def test_options_that_the_engine_cannot_meet_come_with_a_command_that_works(
    folder, options, problem
):
    message = refusal(folder, **options)
    assert problem in message
    follow_advice(message)
    load(folder, **options)


def test_another_tensorrt_version_is_refused_with_both(folder):
    here = TensorRT.find().library
    edit(folder, runtime="tensorrt", library={"name": here.name, "version": "0.9"})
    assert (
        f"built with {here.name} 0.9, and this is {here}. Rebuild it: draftgate-build"
        in refusal(folder, runtime="tensorrt")
    )


def test_another_gpu_is_refused_with_both(folder):
    edit(
        folder,
        runtime="tensorrt",
        library=TensorRT.find().library.model_dump(),
        gpu="NVIDIA L4 (sm_89)",
    )
    assert "built for NVIDIA L4 (sm_89), and this machine has no GPU. Rebuild it" in refusal(
        folder, runtime="tensorrt"
    )


def test_a_wrong_probe_is_refused(folder):
    reference = Manifest.read(folder / "target").reference
    swapped = reference.model_copy(update={"logits": reference.logits[:7] + reference.logits[3:5]})
    edit(folder, reference=swapped.model_dump())
    message = refusal(folder)
    assert "failed its probe: its logits" in message
    follow_advice(message)
    load(folder)


@pytest.mark.parametrize("fault", ["no mask", "the wrong layer tapped"])
def test_a_graph_that_computes_something_else_fails_its_probe(folder, fault):
    path = folder / "target" / "model.onnx"
    model = onnx.load(path)
    nodes = list(model.graph.node)
    if fault == "no mask":
        for node in nodes:
            del node.input[3 if node.op_type == "Attention" else 99 :]
    else:
        picks = next(index for index, node in enumerate(nodes) if node.op_type == "GatherND")
        reshape = next(node for node in nodes if node.output[0] == nodes[picks].input[0])
        reshape.input[0] = next(node.output[0] for node in nodes if node.op_type == "Gather")
    onnx.save(model, path)
    manifest = Manifest.read(path.parent)
    manifest.model_copy(update={"files": {path.name: digest_of(path)}}).write(path.parent)
    assert "failed its probe" in refusal(folder, taps=(1,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2, and this draftgate reads version 1"),
        ({"ranges": 3}, "is damaged: ranges"),
        ({"format": "x"}, "is not a draftgate engine-manifest"),
    ],
)
def test_an_unreadable_manifest(folder, changes, message):
    edit(folder, **changes)
    assert message in refusal(folder)


def test_runtime_and_engines_go_together(folder, target):
    assert "--engines needs --runtime" in refusal(folder, runtime="torch")
    assert "needs --engines DIR" in refusal(None, draft=target, target=target)
    assert "built for the runtime onnx, not tensorrt" in refusal(folder, runtime="tensorrt")


def test_tensorrt_is_preferred_and_an_old_one_is_refused(monkeypatch):
    module = types.ModuleType("tensorrt")
    module.__spec__, module.__version__ = ModuleSpec("tensorrt", None), "10.15.1"
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    assert str(TensorRT.find().library) == "tensorrt 10.15.1"
    module.__version__ = "10.9.0"
    with pytest.raises(SetupError, match=r"10\.9\.0 is too old.* 10\.15 or newer.*pip install"):
        TensorRT.find()


@pytest.mark.parametrize(
    ("library", "capability", "way_out"),
    [
        ("tensorrt 10.15", (7, 0), "--runtime torch"),
        ("tensorrt 10.15", (7, 5), "--dtype float16"),
        ("tensorrt-rtx 1.7.1", (9, 0), r"\[tensorrt\]"),
    ],
)
def test_an_unsupported_gpu_comes_with_a_way_out(library, capability, way_out):
    name, version = library.split()
    with pytest.raises(SetupError, match=way_out):
        TensorRT(None, LibraryVersion(name=name, version=version)).check_gpu(capability, "bfloat16")
