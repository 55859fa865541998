"""Measures what streaming costs a server: CPU time by process, and the tokens that reach clients.

The clients are kept minimal, because they share the machine with the server that they measure.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import grpc
import psutil
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from draftgate.base.errors import ServerError, SetupError, quoted
from draftgate.base.options import ModelOptions
from draftgate.base.progress import Report, silent
from draftgate.bench.results import CpuTime, Route, RouteCost
from draftgate.serving.caller import environment_key
from draftgate.serving.launcher import Address

Ask = Callable[[int], Awaitable[int]]  # streams that many tokens; returns the number of chunks

_PROMPT = "Hello there"
_LAST_CHUNK = b"\r\n0\r\n\r\n"


class _Sample(NamedTuple):
    requests: int
    chunks: int
    seconds: float
    cpu_seconds: Counter[str]

    def cpu_time(self, count: int) -> CpuTime:
        return CpuTime(
            **{name: self.cpu_seconds[name] / count * 1e6 for name in CpuTime.model_fields}
        )


def time_ports(
    options: ModelOptions, stream_counts: list[int], k: int, max_tokens: int, report: Report
) -> list[RouteCost]:
    """Start `draftgate serve`, and measure its ports with each number of streams."""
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
            measure = partial(measure_ports, server.pid, address, openai_port, report=report)
            return [
                cost
                for streams in stream_counts
                for cost in measure(streams, tokens=max_tokens, settings={"num_draft_tokens": k})
            ]
        finally:
            server.terminate()


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def measure_ports(
    pid: int,
    address: Address,
    openai_port: int | None = None,
    streams: int = 32,
    tokens: int = 256,
    seconds: float = 4,
    settings: Mapping[str, str | int | float | bool] | None = None,
    report: Report = silent,
) -> list[RouteCost]:
    """Load each route of the `draftgate serve` whose process is `pid`, with `streams` clients.

    They ask for answers of `tokens` tokens for `seconds`, and then for answers of one token.
    `settings` are further request settings, such as `num_draft_tokens`.
    """
    common = {"ignore_eos": True, "temperature": 1.0, **(settings or {})}

    async def measure() -> list[RouteCost]:
        authority = address.authority(address.grpc_port)
        async with grpc.aio.insecure_channel(authority, [("grpc.enable_http_proxy", 0)]) as channel:
            routes: dict[Route, Ask] = {
                "http": partial(_ask_http, address, common),
                "grpc": partial(_ask_grpc, channel, common),
            }
            if openai_port:
                routes["openai"] = partial(_ask_openai, address.authority(openai_port), common)
            costs: list[RouteCost] = []
            for route, ask in routes.items():
                report("Measuring the ports", len(costs), len(routes))
                await ask(2)  # the first request on a route sets things up
                long = await _sample(pid, partial(ask, tokens), streams, seconds)
                short = await _sample(pid, partial(ask, 1), streams, seconds)
                costs.append(
                    RouteCost(
                        route=route,
                        streams=streams,
                        tokens_per_second=long.requests * tokens / long.seconds,
                        tokens_per_chunk=long.requests * tokens / long.chunks,
                        chunk=long.cpu_time(long.chunks),
                        request=short.cpu_time(short.requests),
                    )
                )
            return costs

    return asyncio.run(measure())


async def _sample(
    pid: int, ask: Callable[[], Awaitable[int]], streams: int, seconds: float
) -> _Sample:
    chunks: list[int] = []
    before, began = _cpu_seconds(pid), time.monotonic()

    async def client() -> None:
        chunks.append(await ask())
        while time.monotonic() < began + seconds:
            chunks.append(await ask())

    await asyncio.gather(*(client() for _ in range(streams)))
    elapsed, cpu = time.monotonic() - began, _cpu_seconds(pid) - before
    return _Sample(requests=len(chunks), chunks=sum(chunks), seconds=elapsed, cpu_seconds=cpu)


def _cpu_seconds(pid: int) -> Counter[str]:
    spent: Any = Counter()
    launcher = psutil.Process(pid)
    spent["ports"] = sum(launcher.cpu_times()[:2])
    for child in launcher.children():
        with suppress(psutil.NoSuchProcess):
            is_triton = child.name() == "tritonserver"
            spent["triton" if is_triton else "ports"] += sum(child.cpu_times()[:2])
            spent["models"] += sum(sum(each.cpu_times()[:2]) for each in child.children(True))
    return spent


async def _ask_http(address: Address, settings: dict[str, Any], tokens: int) -> int:
    body = settings | {"text_input": _PROMPT, "max_tokens": tokens, "stream": True}
    authority = address.authority(address.http_port)
    return await _count_events(authority, "/v2/models/ensemble/generate_stream", body)


async def _ask_openai(authority: str, settings: dict[str, Any], tokens: int) -> int:
    chat = {"messages": [{"role": "user", "content": _PROMPT}]}
    body = settings | chat | {"max_tokens": tokens, "stream": True}
    return await _count_events(authority, "/v1/chat/completions", body)


async def _count_events(authority: str, path: str, body: dict[str, Any]) -> int:
    host, _, port = authority.rpartition(":")
    reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: {authority}\r\nContent-Length: {len(content)}\r\n"
    writer.write(f"{head}Authorization: Bearer {environment_key()}\r\n\r\n{content}".encode())
    received = bytearray()
    try:
        while not received.endswith(_LAST_CHUNK) and (part := await reader.read(1 << 16)):
            received += part
    finally:
        writer.close()
    if b'"length"' not in received:
        raise ServerError(f"{path} gave no whole answer: {quoted(bytes(received[-300:]), 320)}")
    return received.count(b"data: {")


async def _ask_grpc(channel: Any, settings: dict[str, Any], tokens: int) -> int:
    message = ModelInferRequest(model_name="ensemble")
    prompt = message.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
    prompt.contents.bytes_contents.append(_PROMPT.encode())
    for name, value in (settings | {"max_tokens": tokens, "stream": True}).items():
        if isinstance(value, bool):
            message.parameters[name].bool_param = value
        else:
            message.parameters[name].string_param = str(value)
    call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    key = [("authorization", f"Bearer {environment_key()}")]
    responses = [each async for each in call(iter([message.SerializeToString()]), metadata=key)]
    if problem := ModelStreamInferResponse.FromString(responses[-1]).error_message:
        raise ServerError(f"the gRPC port gave no whole answer: {problem}")
    return len(responses)
