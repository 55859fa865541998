"""What the launcher says for each order in which Triton and its stubs can end."""

import os
import queue
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from draftgate.errors import SetupError
from draftgate.options import Deployment, Limits, ModelOptions
from draftgate.serving import launcher
from tests.serving import fake_triton
from tests.support.triton import PATIENCE, eventually

STUB_DIED = "one of Triton's Python processes died"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Tree:
    """Each event returns once it has taken effect, so a list of them is an exact order."""

    def __init__(self, stub_ids):
        self.stubs = [psutil.Process(each) for each in stub_ids]
        self.triton = self.stubs[0].parent()

    def _end(self, process, ending):
        process.send_signal(ending)
        eventually(lambda: has_ended(process))

    def stub_killed(self):
        self._end(self.stubs[-1], signal.SIGKILL)

    def stub_crashes(self):
        self._end(self.stubs[-1], signal.SIGVTALRM)  # as fatal as SIGSEGV, and leaves no core

    def stub_exits(self):
        self._end(self.stubs[-1], fake_triton.EXIT)

    def orphan_gives_up(self):
        self._end(self.stubs[0], fake_triton.GIVE_UP_AS_ORPHAN)

    def stub_reaped(self):
        self.triton.send_signal(fake_triton.REAP)
        eventually(lambda: not self.stubs[-1].is_running())

    def triton_crashes(self):
        self._end(self.triton, fake_triton.CRASH)

    def triton_killed(self):
        self._end(self.triton, signal.SIGKILL)

    def triton_stopped(self):
        self._end(self.triton, signal.SIGTERM)

    def triton_fails_to_load(self):
        self._end(self.triton, fake_triton.FAIL_TO_LOAD)


@pytest.fixture
def message_after(monkeypatch):
    """Runs a fake Triton, plays the events at the given moment, and returns the launcher's error."""

    def run(events, moment):
        log, trees, pending = queue.Queue(), [], events.split()

        def play(now):
            while now == moment and pending:
                getattr(trees[0], pending.pop(0))()

        def is_ready(url):
            if not trees:
                trees.append(Tree(map(int, log.get(timeout=PATIENCE).split()[1:])))
            play("loading")
            return moment != "loading"

        def sleep(seconds):
            assert time.monotonic() < deadline, "the launcher never noticed"
            play("supervised")
            time.sleep(0.01)

        deadline = time.monotonic() + PATIENCE
        command = [sys.executable, "-S", fake_triton.__file__, "3"]
        monkeypatch.setattr(launcher, "triton_command", lambda _: (command, dict(os.environ)))
        monkeypatch.setattr(launcher, "is_ready", is_ready)
        monkeypatch.setattr(
            launcher, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic)
        )
        address, two = launcher.Address.on_free_ports(), Deployment(instances=2)
        try:
            with launcher.running_server(
                ModelOptions(), Limits(), address, echo=log.put, deployment=two
            ) as server:
                play("ready")
                server.supervise()
        except SetupError as error:
            message = str(error)
        assert not pending, f"the launcher gave up on a sound server: {message}"
        assert not any(each.is_running() for each in [trees[0].triton, *trees[0].stubs])
        return message

    return run


@pytest.mark.parametrize("moment", ["ready", "supervised"])
@pytest.mark.parametrize(
    "events",
    [
        "stub_killed",
        "stub_exits",
        "stub_killed stub_reaped",
        "stub_killed triton_crashes",
        "stub_crashes triton_crashes",
        "stub_killed triton_crashes orphan_gives_up",
        "stub_killed stub_reaped triton_crashes",
        "triton_crashes stub_killed",  # a large stub takes longer to die than Triton does
    ],
)
def test_a_dead_stub_is_named(message_after, events, moment):
    assert message_after(events, moment).startswith(STUB_DIED)


@pytest.mark.parametrize("ending", ["triton_crashes", "stub_reaped triton_fails_to_load"])
def test_a_stub_that_dies_while_loading_is_named(message_after, ending):
    assert message_after(f"stub_killed {ending}", "loading").startswith(STUB_DIED)


@pytest.mark.parametrize("moment", ["loading", "ready", "supervised"])
@pytest.mark.parametrize(
    ("events", "start", "end"),
    [
        ("triton_crashes", "Triton exited with status 134", "a stack trace"),
        ("triton_crashes stub_exits", "Triton exited with status 134", "a stack trace"),
        ("triton_crashes orphan_gives_up", "Triton exited with status 134", "detected."),
        ("triton_killed", "Triton exited with status -9", ""),
        ("triton_stopped", "Triton was told to stop, and exited with status 0", "received."),
    ],
)
def test_tritons_own_ending_is_not_blamed_on_a_stub(message_after, events, start, end, moment):
    message = message_after(events, moment)
    assert message.startswith(start)
    assert message.endswith(end)
