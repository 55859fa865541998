"""A real Triton on loopback, and plain clients of its three routes."""

import json
import queue
import re
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from draftgate.serving.launcher import Address, running_server
from tests.support.tiny import split_options

PATIENCE = 60
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


@contextmanager
def serving(**arguments):
    address = Address.on_free_ports()
    with running_server(
        *split_options(arguments), address, echo=partial(print, file=sys.__stderr__)
    ):
        yield Triton(address)


class Triton:
    def __init__(self, address):
        self.address = address
        self.url = address.url

    def open(self, route, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        return _OPENER.open(f"{self.url}/v2/{route}", data, PATIENCE)

    def generate(self, body, model="ensemble"):
        """The response, or {"error": ...}."""
        try:
            with self.open(f"models/{model}/generate", body) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)

    def events(self, body):
        with self.open("models/ensemble/generate_stream", body) as lines:
            for line in lines:
                if line.strip():
                    yield json.loads(line.removeprefix(b"data:"))

    def gauges(self):
        with _OPENER.open(f"http://127.0.0.1:{self.address.metrics_port}/metrics") as response:
            found = re.findall(r"^draftgate_(\w+) (\S+)$", response.read().decode(), re.MULTILINE)
        assert found
        return {name: float(value) for name, value in found}

    def idle(self):
        return not any(self.gauges().values())

    @contextmanager
    def grpc(self):
        with grpc.InferenceServerClient(f"127.0.0.1:{self.address.grpc_port}") as client:
            yield GrpcStream(client)


class GrpcStream:
    def __init__(self, client):
        self.client = client
        self._inbox = queue.Queue()
        client.start_stream(lambda result, error: self._inbox.put(error or result))

    def send(self, tensors, model="ensemble", **options):
        inputs = []
        for name, value in tensors.items():
            kinds = {str: object, bytes: object, int: np.int32, float: np.float32, bool: np.bool_}
            array = (
                value if isinstance(value, np.ndarray) else np.array([[value]], kinds[type(value)])
            )
            inputs.append(grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        self.client.async_stream_infer(model, inputs, **options)

    def receive(self):
        """A result, or an exception."""
        return self._inbox.get(timeout=PATIENCE)

    def until_finished(self):
        results = []
        while not results or results[-1].as_numpy("finish_reason") is None:
            results.append(self.receive())
            if isinstance(results[-1], Exception):
                raise results[-1]
        return results


def text_of(results):
    return "".join(result.as_numpy("text_output")[0].decode() for result in results)


def as_list(value):
    return value if isinstance(value, list) else [value]
