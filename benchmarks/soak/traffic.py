"""Sends one seeded request at a time, on any port, from a client that may misbehave."""

import json
import queue
import socket
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any

import httpx
import tritonclient.grpc as triton

from draftgate.serving.grpc_messages import infer_arguments, read_result
from draftgate.serving.launcher import Address

SECRETS = {"public": "public-0123456789abcdef", "tool": "tool-0123456789abcdef"}
LEFT = "left"  # the client did not stay for the ending

Endings = Generator[str | None, None, None]  # one for each response; None unless it ends

_TIMEOUT_SECONDS = 120
_WORDS = ["red", "green", "blue", "one", "two", "three", "and", "the"]
_VERIFIERS = ["lossless", "lossless", "lossy", "fsd", "mars", "bounded"]
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_BEHAVIOURS = {"stays": 14, "leaves": 2, "stops": 1, "times out": 1, "is wrong": 1, "has no key": 1}


@dataclass(frozen=True)
class Traffic:
    address: Address
    openai_port: int
    http: httpx.Client

    def send(self, name: str) -> list[str]:
        """Send the request that `name` seeds. Returns its endings: finish reasons, `error` or LEFT."""
        rng = Random(name)
        (behaviour,) = rng.choices([*_BEHAVIOURS], [*_BEHAVIOURS.values()])
        request = _request(rng, behaviour)
        secret = "none" if behaviour == "has no key" else rng.choice([*SECRETS.values()])
        headers = {"authorization": f"Bearer {secret}", "x-request-id": name}
        port = rng.choice([self._by_http, self._by_grpc, self._by_openai])
        if behaviour == "leaves" and rng.random() < 0.2:
            self._send_half(headers)
            return [LEFT]
        endings, stopped = [], False
        with closing(port(request, name, headers)) as responses:
            for ending in responses:
                endings += [ending] if ending else []
                if behaviour == "leaves" and not endings:
                    return [LEFT]
                if behaviour == "stops" and not stopped:
                    stopped, stop = True, {"id": name, "stop": True}
                    self.http.post(self.ensemble("generate"), json=stop, headers=headers)
        return endings

    def ensemble(self, route: str) -> str:
        return f"{self.address.url}/v2/models/ensemble/{route}"

    def _by_http(self, request: dict[str, Any], name: str, headers: dict[str, str]) -> Endings:
        route = self.ensemble("generate_stream" if request["stream"] else "generate")
        for event in self._events(route, request | {"id": name}, headers):
            yield "error" if "error" in event else event.get("finish_reason")

    def _by_openai(self, request: dict[str, Any], name: str, headers: dict[str, str]) -> Endings:
        body = {"prompt" if key == "text_input" else key: each for key, each in request.items()}
        route = f"http://127.0.0.1:{self.openai_port}/v1/completions"
        for event in self._events(route, body, headers):
            # An answer that was cut short is an error on this port, with its reason in the receipt.
            reason = event.get("receipt", {}).get("finish_reason")
            yield reason or ("error" if "error" in event else None)

    def _by_grpc(self, request: dict[str, Any], name: str, headers: dict[str, str]) -> Endings:
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        authority, ended = self.address.authority(self.address.grpc_port), False
        with triton.InferenceServerClient(authority) as client:
            client.start_stream(lambda result, error: inbox.put(error or result), headers=headers)
            client.async_stream_infer(**infer_arguments(request, name))
            try:
                while not ended:
                    ending = _ending_of(inbox.get(timeout=_TIMEOUT_SECONDS))
                    ended = bool(ending)
                    yield ending
            finally:
                client.stop_stream(cancel_requests=not ended)
        while not inbox.empty():  # anything here is one ending too many
            yield _ending_of(inbox.get())

    def _events(self, url: str, body: dict[str, Any], headers: dict[str, str]) -> Iterator[Any]:
        with self.http.stream(
            "POST", url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS
        ) as reply:
            pending = b""
            for part in reply.iter_bytes():
                *lines, pending = (pending + part).split(b"\n")
                yield from (json.loads(each[5:]) for each in lines if each.startswith(b"data: {"))
            if pending:
                yield json.loads(pending)

    def _send_half(self, headers: dict[str, str]) -> None:
        lines = ["POST /v2/models/ensemble/generate HTTP/1.1", "host: soak", "content-length: 99"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        with socket.create_connection(("127.0.0.1", self.address.http_port)) as connection:
            connection.sendall("\r\n".join([*lines, "", "{"]).encode())


def _ending_of(reply: Any) -> str | None:
    return "error" if isinstance(reply, Exception) else read_result(reply).get("finish_reason")


def _request(rng: Random, behaviour: str) -> dict[str, Any]:
    request: dict[str, Any] = {
        "text_input": " ".join(rng.choices(_WORDS, k=rng.randint(1, 60))),
        "max_tokens": rng.randint(1, 24),
        "stream": rng.random() < 0.5,
        "verifier": rng.choice(_VERIFIERS),
        "temperature": rng.choice([0, 0.8]),
    }
    if drafter := rng.choice([None, "model", "lookup"]):
        request |= {"drafter": drafter, "num_draft_tokens": rng.randint(0, 5)}
    if behaviour in ("leaves", "stops", "times out"):
        request |= {"max_tokens": 100, "ignore_eos": True, "stream": True}
        return request | ({"timeout_s": 0.02} if behaviour == "times out" else {})
    if behaviour == "is wrong":
        return request | rng.choice(
            [{"top_p": 2}, {"text_input": "long " * 40_000}, {"epsilom": 1}]
        )
    guides = [
        ("regex", f"[a-z]{{1,{rng.randint(2, 500)}}}"),
        ("json_schema", json.dumps(_SCHEMA)),
    ]
    if rng.random() < 0.2:
        kind, guide = rng.choice(guides)
        request |= {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    return request
