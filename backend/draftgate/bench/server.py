"""Starts `draftgate serve` for the benchmark of its ports."""

import subprocess
import sys
import tempfile

from draftgate.base.errors import SetupError
from draftgate.base.options import ModelOptions
from draftgate.base.progress import Report
from draftgate.bench.ports import measure_ports
from draftgate.bench.results import RouteCost
from draftgate.serving.launcher import Address


def time_ports(
    options: ModelOptions, stream_counts: list[int], k: int, max_tokens: int, report: Report
) -> list[RouteCost]:
    address, openai_port = Address.on_free_ports(), Address.on_free_ports().http_port
    values = options.model_dump(exclude_defaults=True) | address.model_dump()
    command = [sys.executable, "-m", "draftgate", "serve", f"--openai-port={openai_port}"]
    command += [_flag(name.replace("_", "-"), value) for name, value in values.items()]
    report("Starting a server", 0, 1)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            if not any(line.startswith("Ready") for line in server.stdout or ()):
                log.seek(0)
                raise SetupError(f"the server did not start: {log.read()[-2000:].strip()}")
            report("Starting a server", 1, 1)
            return [
                cost
                for streams in stream_counts
                for cost in measure_ports(
                    server.pid,
                    address,
                    openai_port,
                    streams=streams,
                    tokens=max_tokens,
                    settings={"num_draft_tokens": k},
                    report=report,
                )
            ]
        finally:
            server.terminate()


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"
