"""The launcher's verdict on a stand-in for Triton, whichever of its processes is seen to end first."""

import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from draftgate.base.errors import SetupError
from draftgate.base.progress import silent
from draftgate.serving import launcher
from draftgate.serving.supervisor import MAX_RESTARTS, Supervisor

READY = {"name": "speculator", "state": "READY"}
# It starts a stub. Then, as its argument says, it ignores the stub's end, crashes on it, or exits.
STAND_IN = """
import os, subprocess, sys, time
stub = subprocess.Popen(["sleep", "600"])
print("last words", flush=True)
if sys.argv[1] == "hangs":
    time.sleep(600)
stub.wait()
os._exit(0) if sys.argv[1] == "exits" else os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("already_over", [False, True])
@pytest.mark.parametrize(
    ("reaction", "message"),
    [
        ("hangs", "Python processes died: a stub was ended by signal 9"),
        ("crashes", "Python processes died: .* was ended by signal 9"),
        ("exits", "Triton was stopped"),
    ],
)
def test_the_launcher_gives_its_own_message(reaction, message, already_over, monkeypatch):
    command = [sys.executable, "-c", STAND_IN, reaction]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    children = psutil.Process(process.pid).children
    heard = []
    monkeypatch.setattr(launcher, "model_states", lambda url: [READY] * len(heard))
    if reaction == "hangs":
        monkeypatch.setattr(launcher, "_CRASH_SECONDS", 0)
    server = launcher.TritonProcess(process, silent, heard.append, verbose=True)
    server.wait_until_ready("unused")
    children()[0].kill()
    if already_over and reaction != "hangs":
        process.wait()
    with pytest.raises(SetupError, match=rf"(?s){message}.*last words"):
        server.supervise()


def test_a_triton_that_keeps_dying_is_given_up_on():
    history = []

    class Dying:
        def supervise(self, meanwhile):
            raise launcher.TritonDiedError("it crashed", ["last words"])

    @contextmanager
    def start():
        history.append("started")
        yield Dying()
        history.append("stopped")

    said = []
    with (
        pytest.raises(SetupError, match=r"(?s)giving up.*it crashed.*last words"),
        Supervisor(start, said.append) as supervisor,
    ):
        supervisor.run(lambda: None)
    assert history == ["started", "stopped"] * (MAX_RESTARTS + 1)
    assert sum("it crashed. Starting Triton again" in each for each in said) == MAX_RESTARTS
