"""The launcher's verdict on a stand-in for Triton, whichever of its processes is seen to end first."""

import subprocess
import sys

import psutil
import pytest

from draftgate.base.errors import SetupError
from draftgate.base.progress import silent
from draftgate.serving import launcher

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
        ("hangs", "Python processes died"),
        ("crashes", "Python processes died"),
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
    server = launcher.Server(process, silent, heard.append, verbose=True)
    server.wait_until_ready("unused")
    children()[0].kill()
    if already_over and reaction != "hangs":
        process.wait()
    with pytest.raises(SetupError, match=rf"(?s){message}.*last words"):
        server.supervise()
