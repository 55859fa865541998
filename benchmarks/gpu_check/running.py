"""Runs one part of the check, and both shows and saves its output as it comes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.wheels import CHECKOUT

_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the tests need none of the host's plugins
}


def run_part(part: Part, python: Path, results: Results) -> str:
    """Run the part and return its outcome, which starts with passed, failed or skipped."""
    if part.lacks:
        return f"skipped: it needs {part.lacks}"
    started = time.monotonic()
    with tempfile.TemporaryFile() as figures:
        for command in part.commands:
            keep = part.prints_json and command is part.commands[-1]
            status = _run([str(python), "-m", *command], results, figures if keep else None)
            if status:
                return f"failed: {command[0]} exited with status {status}"
        if part.prints_json:
            figures.seek(0)
            results.replace_log(figures.read())
    return f"passed in {time.monotonic() - started:.0f} s"


def _run(command: list[str], results: Results, figures: IO[bytes] | None) -> int:
    reading, writing = os.pipe()
    with subprocess.Popen(
        command,
        cwd=CHECKOUT,
        env=os.environ | _VARIABLES,
        stdout=figures or writing,
        stderr=writing,
    ) as process:
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            while output := pipe.read(1 << 16):
                results.log(output)
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
    return process.returncode
