"""A real Triton on loopback, and plain clients of its three routes."""

import json
import queue
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from draftgate.engine.core import Occupancy
from draftgate.serving.launcher import Address, running_server
from tests.support.tiny import split_options

PATIENCE = 60
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def serving(deployment=None, flags=(), **arguments):
    address, echo = Address.on_free_ports(), partial(print, file=sys.__stderr__)
    with running_server(
        *split_options(arguments), address, echo=echo, flags=flags, deployment=deployment
    ) as server:
        yield Triton(address, server.process)


@contextmanager
def serve_command(*flags, program=(sys.executable, "-m", "draftgate"), **popen):
    """`draftgate serve` as a child process, once it has printed its example request."""
    address = Address.on_free_ports()
    ports = [f"--{name.replace('_', '-')}={value}" for name, value in address if name != "host"]
    command = [*program, "serve", "--device=cpu", "--drain-seconds=3", *ports, *flags]
    # A shell that ran the tests in the background would have left SIGINT ignored.
    popen["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as launcher:
        try:
            triton = Triton(address, launcher)
            triton.example = shlex.split(next(line for line in launcher.stdout if "curl" in line))[
                -1
            ].encode()
            yield triton
        finally:
            launcher.terminate()


class Triton:
    def __init__(self, address, process):
        self.address, self.process = address, process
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

    def metrics(self):
        """(name, labels, value) for each of our series."""
        with _OPENER.open(f"http://127.0.0.1:{self.address.metrics_port}/metrics") as response:
            found = re.findall(
                r"^draftgate_(\w+){(.*)} (\S+)$", response.read().decode(), re.MULTILINE
            )
        return [(name, labels, float(value)) for name, labels, value in found]

    def metric(self, name, label=""):
        return sum(
            value for found, labels, value in self.metrics() if found == name and label in labels
        )

    def gauges(self):
        eventually(lambda: {name for name, _, _ in self.metrics()} >= set(Occupancy._fields))
        return {name: self.metric(name) for name in Occupancy._fields}

    def idle(self):
        return not any(self.gauges().values())

    @contextmanager
    def grpc(self, headers=None):
        with grpc.InferenceServerClient(f"127.0.0.1:{self.address.grpc_port}") as client:
            yield GrpcStream(client, headers)


class GrpcStream:
    def __init__(self, client, headers):
        self.client = client
        self._inbox = queue.Queue()
        client.start_stream(lambda result, error: self._inbox.put(error or result), headers=headers)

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

    def receive(self, seconds=PATIENCE):
        """A result, or an exception."""
        return self._inbox.get(timeout=seconds)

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
