"""The Locust user and its options. They work in the web UI, headless, and with workers.

In Locust's table, a request's content size is its number of tokens. Time to first token and time
per output token have rows of their own, which the totals leave out.
"""

import itertools
import logging
import random
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group
from locust import User, events, task
from locust.runners import WorkerRunner

from draftgate.base.dialogues import PROMPT_COLUMN_HELP, SAMPLES, read_dialogues
from draftgate.base.errors import DraftgateError
from draftgate.serving import client
from draftgate_load.sample import Sample, measure
from draftgate_load.workload import Workload, parse_mix

_SAMPLE_MESSAGE = "draftgate_sample"
_LOOPBACK = "127.0.0.1"
_WORKER_STRIDE = 7919  # so that workers start at different places in the prompts
_PAUSE_AFTER_ERROR = 0.1  # seconds; without a pause, users would spin on a server that is down

_log = logging.getLogger(__name__)


def _add_options(parser: Any) -> None:
    parser.set_defaults(web_host=_LOOPBACK, master_bind_host=_LOOPBACK)  # not every interface
    add = parser.add_argument
    add(
        "--protocol", choices=["http", "grpc"], default="http", help="For grpc, -H is the gRPC port"
    )
    add(
        "--verifier", default="lossless", help="A setting or a mix, as 3*lossless+lossy:epsilon=0.5"
    )
    add("--prompts", default="", help="JSON Lines, CSV or text. Default: a built-in set")
    add("--prompt-column", default="", help=PROMPT_COLUMN_HELP)
    add("--raw", action="store_true", default=False, help="Send prompts with no chat template")
    add("--max-tokens", type=int, default=128, help="The longest answer")
    add("--ignore-eos", action="store_true", default=False, help="Make every answer that long")
    add(
        "--arrival-rate",
        type=float,
        default=0.0,
        help="Poisson requests a second for each user; 0 is a closed loop",
    )
    add("--requests-per-user", type=int, default=0, help="End the run after so many; 0 is no limit")
    add("--first-request", type=int, default=0, help="Where in the prompts to start")
    add("--request-timeout", type=float, default=600.0, help="Seconds until a request fails")
    add(
        "--samples",
        default="",
        include_in_web_ui=False,
        help="Append each request to this JSON Lines file",
    )


def _workload(options: Any) -> Workload:
    if options.arrival_rate < 0 or options.request_timeout <= 0:
        raise DraftgateError("--arrival-rate must be at least 0, and --request-timeout above 0")
    return Workload(
        mix=parse_mix(options.verifier),
        prompts=read_dialogues(Path(options.prompts), options.prompt_column)
        if options.prompts
        else SAMPLES,
        chat=not options.raw,
        settings={"max_tokens": options.max_tokens, "ignore_eos": options.ignore_eos},
        salt=uuid.uuid4().hex,
    )


class _Run:
    """This process's state during the current test. The options may change between tests."""

    def __init__(self) -> None:
        self.workload: Workload | None = None
        self.indices = itertools.count()
        self.collected = 0

    def attach(self, environment: Any, **_: Any) -> None:
        self.environment = environment
        if environment.runner and not isinstance(environment.runner, WorkerRunner):
            environment.runner.register_message(_SAMPLE_MESSAGE, self.collect)

    def start(self, environment: Any, **_: Any) -> None:
        runner = environment.runner
        worker = isinstance(runner, WorkerRunner)
        first = environment.parsed_options.first_request
        self.indices = itertools.count(
            first + (runner.worker_index * _WORKER_STRIDE if worker else 0)
        )
        self.collected, self.workload = 0, None
        try:
            self.workload = _workload(environment.parsed_options)
        except DraftgateError as error:
            _log.error("%s", error)
            environment.process_exit_code = 2
            self.end()

    def collect(self, msg: Any, **_: Any) -> None:
        """Record a finished request. This runs on the master, or in the only process."""
        options = self.environment.parsed_options
        if options.samples:
            with Path(options.samples).open("a", encoding="utf-8") as file:
                print(msg.data, file=file)
        self.collected += 1
        if self.collected == options.requests_per_user * self.environment.runner.target_user_count:
            self.end()

    def end(self) -> None:
        runner = self.environment.runner
        gevent.spawn(runner.stop if self.environment.web_ui else runner.quit)


_run = _Run()
events.init_command_line_parser.add_listener(_add_options)
events.init.add_listener(_run.attach)
events.test_start.add_listener(_run.start)


class DraftgateUser(User):
    host = "http://127.0.0.1:8000"

    def on_start(self) -> None:
        self._options = self.environment.parsed_options
        self._in_flight = Group()
        self._stream: Callable[[str, dict[str, Any]], client.Events] = client.stream
        if self._options.protocol == "grpc":
            from draftgate_load import grpc_transport

            self._stream = grpc_transport.stream
        self._sent = 0

    def on_stop(self) -> None:
        self._in_flight.kill()

    @task
    def generate(self) -> None:
        options, workload = self._options, _run.workload
        if workload is None or self._sent == options.requests_per_user > 0:
            Event().wait()  # until the run ends
            return
        self._sent += 1
        index = next(_run.indices)
        if options.arrival_rate:
            # Arrivals do not wait for answers, so a slow server still gets the full rate.
            gevent.sleep(random.Random(f"gap {index}").expovariate(options.arrival_rate))
            self._in_flight.spawn(self._send, *workload.request(index))
        elif self._send(*workload.request(index)).error:
            gevent.sleep(_PAUSE_AFTER_ERROR)

    def _send(self, label: str, body: dict[str, Any]) -> Sample:
        seconds = self._options.request_timeout
        too_slow = DraftgateError(f"no answer within {seconds:g} s")
        with closing(self._stream(self.host, body)) as responses, gevent.Timeout(seconds, too_slow):
            sample = measure(label, responses)

        environment = self.environment
        environment.events.request.fire(
            request_type=self._options.protocol,
            name=label,
            response_time=sample.latency_ms,
            response_length=sample.tokens,
            exception=DraftgateError(sample.error) if sample.error else None,
        )
        for kind, milliseconds in (("ttft", sample.ttft_ms), ("tpot", sample.tpot_ms)):
            if milliseconds is not None and not sample.error:
                environment.stats.get(label, kind).log(milliseconds, 0)
        environment.runner.send_message(_SAMPLE_MESSAGE, sample.model_dump_json())
        return sample
