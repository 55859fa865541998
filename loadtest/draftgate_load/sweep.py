"""Runs each setting at each level of load. Locust is a child process, to keep gevent out of ours."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from draftgate.base.errors import SetupError
from draftgate.base.progress import Report
from draftgate_load.journal import Journal
from draftgate_load.results import LoadResults, Measurement
from draftgate_load.sample import Sample
from draftgate_load.workload import BASELINE

_WARM_UP_TOKENS = 16
_STOP_SECONDS = 10


class LoadLevel(NamedTuple):
    """The journal's keys are made from these fields in this order, so reordering them loses runs."""

    load: float  # users in a closed loop, or else requests a second
    users: int
    arrival_rate: float  # requests a second from each user; 0 is a closed loop
    requests_per_user: int


@dataclass(frozen=True)
class LoadSweep:
    settings: list[str]  # the target alone is added to these
    levels: list[LoadLevel]
    repeats: int
    locust_flags: list[str]  # what every run shares: the host, the prompts, the output length

    @property
    def _runs(self) -> list[tuple[LoadLevel, int, str]]:
        settings = list(dict.fromkeys([BASELINE, *self.settings]))
        return [
            (level, repeat, setting)
            for level in self.levels
            for repeat in range(self.repeats)
            # Alternate the order, so that a machine whose speed drifts favours no setting.
            for setting in settings[:: -1 if repeat % 2 else 1]
        ]

    def finished(self, journal: Journal) -> int:
        """Count the runs that the journal already holds."""
        return sum(bool(journal.get(run)) for run in self._runs)

    def is_complete(self, journal: Journal) -> bool:
        return self.finished(journal) == len(self._runs)

    def run(
        self,
        results: LoadResults,
        journal: Journal,
        save: Callable[[LoadResults], None],
        report: Report,
    ) -> None:
        """Make the missing runs, and save after each, so that an interrupted sweep keeps its results."""
        runs = self._runs
        self._warm_up(list(dict.fromkeys(run[2] for run in runs if not journal.get(run))), report)
        cells: dict[tuple[float, str], list[list[Sample]]] = defaultdict(list)
        for done, run in enumerate(runs):
            report("Runs", done, len(runs))
            (level, repeat, setting), kept = run, journal.get(run)
            # Each repeat uses different prompts, so that the interval covers their variation too.
            first = repeat * level.users * level.requests_per_user
            samples = kept or self._locust(setting, level, f"--first-request={first}")
            cells[level.load, setting].append(samples)
            results.synthetic_acceptance |= any(sample.synthetic for sample in samples)
            results.quantization |= samples[-1].quantization
            results.complete = run is runs[-1]
            if not kept:
                journal.add(run, samples)
            if not kept or results.complete:
                measured = [
                    Measurement.of(name, load, each, results.objectives)
                    for (load, name), each in cells.items()
                ]
                results.conclude(measured)
                save(results)
        report("Runs", len(runs), len(runs))

    def _warm_up(self, settings: list[str], report: Report) -> None:
        """Send a short request with each setting, which also finds one that the server refuses."""
        for done, setting in enumerate(settings):
            report("Warming up the settings", done, len(settings))
            level = LoadLevel(load=1, users=1, arrival_rate=0, requests_per_user=1)
            samples = self._locust(setting, level, f"--max-tokens={_WARM_UP_TOKENS}")
            if samples[0].error:
                raise SetupError(f"{setting} failed in the warm-up: {samples[0].error}")
        report("Warming up the settings", len(settings), len(settings))

    def _locust(self, setting: str, level: LoadLevel, *overrides: str) -> list[Sample]:
        with tempfile.TemporaryDirectory(prefix="draftgate-load-") as scratch:
            samples, log = Path(scratch, "samples.jsonl"), Path(scratch, "locust.log")
            command = [
                *(sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("users.py"))),
                *("--headless", "--only-summary", "--exit-code-on-error=0"),
                f"--users={level.users}",
                f"--spawn-rate={level.users}",
                f"--arrival-rate={level.arrival_rate}",
                f"--requests-per-user={level.requests_per_user}",
                f"--verifier={setting}",
                f"--samples={samples}",
                *self.locust_flags,
                *overrides,
            ]
            # Run in the scratch folder, so that a locust.conf in the user's folder has no effect.
            with log.open("w") as output:
                child = subprocess.Popen(
                    command,
                    cwd=scratch,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            try:
                child.wait()
            finally:
                _stop(child)
            if child.returncode or not samples.exists():
                ending = log.read_text(errors="replace")[-2000:]
                raise SetupError(f"Locust failed. Its log ends:\n{ending}")
            return [Sample.model_validate_json(line) for line in samples.read_bytes().splitlines()]


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Send SIGTERM first, so that Locust's users can cancel their requests, and then kill it."""
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
