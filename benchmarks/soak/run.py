"""Starts the server, sends the traffic, and compares what the clients saw with the request log."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.soak.flood import Flood, flood
from benchmarks.soak.traffic import LEFT, SECRETS, Traffic
from draftgate.base.progress import Report, silent
from draftgate.serving.control import ControlClient
from draftgate.serving.launcher import Address

_CLIENTS, _STAGES, _RELOAD_EVERY = 8, 10, 40
# The cache holds about three of the longer requests, so they preempt each other.
_SERVER = ["--target=toy-target", "--device=cpu", "--kv-cache-tokens=768", "--max-batch-size=6"]
_SERVER += ["--verifiers=all"]
_POLICIES = [
    "min_strict_tokens = 2",
    "[keys.public]\nverifiers = ['lossless', 'bounded']\nmax_requests = 3",
    "not a policy",
]


class Usage(NamedTuple):
    """The resources that `serve`, Triton and its Python processes hold together while idle."""

    requests: int
    mebibytes: float
    threads: int
    descriptors: int


@dataclass
class Outcome:
    usage: list[Usage]
    endings: Counter[str]  # as logged
    preemptions: int
    reloads: int
    flood: Flood
    faults: list[str]
    seconds_to_stop: float


def soak(
    folder: Path, requests: int, seed: int, flags: Sequence[str] = (), report: Report = silent
) -> Outcome:
    names = [f"soak-{seed}-request-{index:07}" for index in range(requests)]
    seen: dict[str, list[str]] = {}
    usage = []
    with _serving(folder, flags) as (process, traffic), ThreadPoolExecutor(_CLIENTS) as clients:
        for stage in range(_STAGES):
            part = names[len(seen) : requests * (stage + 1) // _STAGES]
            for name, endings in zip(part, clients.map(traffic.send, part), strict=True):
                seen[name] = endings
                report("Requests", len(seen), requests)
                if len(seen) % _RELOAD_EVERY == 0:
                    turn = len(seen) // _RELOAD_EVERY % len(_POLICIES)
                    (folder / "policy.toml").write_text(_POLICIES[turn])
                    process.send_signal(signal.SIGHUP)
            _await_lines(folder / "requests.jsonl", len(seen))
            usage.append(_usage(process.pid, len(seen)))
        (folder / "policy.toml").write_text(_POLICIES[0])  # this policy has no quota
        ControlClient(process.pid).reload()
        flooded = flood(traffic)
        began = time.monotonic()
    seconds_to_stop = time.monotonic() - began

    lines = [json.loads(each) for each in (folder / "requests.jsonl").read_text().splitlines()]
    said = (folder / "stderr").read_text()
    faults = [*_disagreements(seen, lines), *flooded.faults]
    faults += [f"serve exited with {process.returncode}"] if process.returncode else []
    faults += [f"a traceback in {folder / 'stderr'}"] if "Traceback" in said else []
    mixed = [each for each in lines if each["request_id"] in seen]
    return Outcome(
        usage=usage,
        endings=Counter(each["ending"] for each in mixed),
        preemptions=sum(each.get("preemptions", 0) for each in mixed),
        reloads=said.lower().count("reloaded"),
        flood=flooded,
        faults=faults,
        seconds_to_stop=seconds_to_stop,
    )


def _disagreements(seen: dict[str, list[str]], lines: list[dict[str, str]]) -> Iterator[str]:
    logged = defaultdict(list)
    for line in lines:
        logged[line["request_id"]].append(
            "error" if line["ending"] == "refused" else line["ending"]
        )
    for name, endings in seen.items():
        if (
            len(logged[name]) != 1
            or endings not in ([LEFT], logged[name])
            or "failed" in logged[name]
        ):
            yield f"{name}: the client saw {endings}, and the log has {logged[name]}"


@contextmanager
def _serving(
    folder: Path, flags: Sequence[str]
) -> Iterator[tuple["subprocess.Popen[str]", Traffic]]:
    keys = "".join(f'{name} = "{secret}"\n' for name, secret in SECRETS.items())
    (folder / "keys.toml").write_text(f"[keys]\n{keys}")
    (folder / "policy.toml").write_text(_POLICIES[0])
    address = Address.on_free_ports()
    openai_port = address.check_free().http_port
    command = [sys.executable, "-m", "draftgate", "serve", *_SERVER, *flags]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in address]
    command += [f"--openai-port={openai_port}", f"--request-log={folder / 'requests.jsonl'}"]
    command += [f"--{name}={folder / name}.toml" for name in ("keys", "policy")]
    unkept = httpx.Limits(max_keepalive_connections=0)
    with (
        (folder / "stderr").open("w") as stderr,
        httpx.Client(trust_env=False, limits=unkept) as http,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            if not any("curl" in line for line in process.stdout or ()):
                raise RuntimeError(f"serve did not start: {(folder / 'stderr').read_text()}")
            yield process, Traffic(address, openai_port, http)
        finally:
            process.terminate()


def _await_lines(log: Path, count: int) -> None:
    """Wait for requests whose clients have left. A line that never comes is reported later."""
    deadline = time.monotonic() + 30
    while log.read_bytes().count(b"\n") < count and time.monotonic() < deadline:
        time.sleep(0.05)


def _usage(pid: int, requests: int) -> Usage:
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return Usage(
        requests=requests,
        mebibytes=sum(each.memory_info().rss for each in family) / 2**20,
        threads=sum(each.num_threads() for each in family),
        descriptors=sum(each.num_fds() for each in family),
    )
