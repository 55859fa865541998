import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import draftgate
from tests.support import tiny
from tests.support.script import ask
from tests.support.triton import eventually, serve_command


def test_the_local_engine(draft, target):
    expected = ask(tiny.engine(draft, target), [tiny.BOS, 4, 8, 9], max_tokens=12)
    chat, settings = (
        [{"role": "user", "content": "w4"}],
        {"max_tokens": 12, "chat_template_kwargs": {"enable_thinking": True}},
    )
    with draftgate.LocalEngine(draft=draft, target=target, device="cpu") as engine:
        with ThreadPoolExecutor(3) as pool:
            answers = list(
                pool.map(lambda _: engine.generate(chat, rearm_on=["x"], **settings), range(3))
            )
        assert [(each.text, each.token_ids) for each in answers] == [
            (expected.text, expected.ids)
        ] * 3
        assert (answers[0].receipt["min_strict_tokens"], answers[0].receipt["rearm_on"][-1]) == (
            4,
            "x",
        )
        assert "".join(each.text for each in engine.stream(chat, **settings)) == expected.text
        with pytest.raises(draftgate.DraftgateError, match=r"^top_p: must"):
            engine.generate("w4", top_p=2)
    with pytest.raises(draftgate.DraftgateError, match="closed"):
        engine.generate("w4")


def test_closing_a_local_stream_stops_it():
    with draftgate.LocalEngine(target="toy-target", device="cpu") as engine:
        stream = engine.stream("a", max_tokens=40_000, end_id=-1)
        next(stream)
        stream.close()
        eventually(lambda: not engine._worker.engine.busy)


def test_a_wheel_installed_outside_the_checkout_serves(tmp_path):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), check=True, cwd=tmp_path, capture_output=True, text=True
        ).stdout.strip()

    pip, home = [sys.executable, "-m", "pip"], tmp_path / "environment"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", Path(__file__).parents[2])
    run(sys.executable, "-m", "venv", "--without-pip", home)
    python = home / "bin" / "python"
    run(
        *pip, "--python", python, "install", "--no-deps", "--no-index", next(tmp_path.glob("*.whl"))
    )
    # The dependencies are borrowed. A plain path does not bring the editable checkout along.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import draftgate; print(draftgate.__file__)").startswith(str(home))
    assert (home / "share/draftgate/model_repository/ensemble/config.pbtxt").exists()
    assert (packages / "draftgate_load" / "report.html").exists()
    with serve_command(
        "--target=toy-target", program=[home / "bin" / "draftgate"], cwd=tmp_path
    ) as triton:
        assert (
            draftgate.Client(triton.url).generate("hello", max_tokens=3, end_id=-1).finish_reason
            == "length"
        )
