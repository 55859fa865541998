"""The `speculator` model. It only hands requests on: the engine and the sender have their own threads."""

import json
from functools import partial
from typing import Any

from draftgate.assembly.loading import (
    as_served,
    for_instance,
    load_engine,
    warn_if_thinking_greedily,
)
from draftgate.assembly.pairing import open_pair
from draftgate.base import progress
from draftgate.base.errors import DraftgateError, RequestError, UnhealthyError
from draftgate.base.options import NO_DRAFT
from draftgate.engine.core import check_cancellable
from draftgate.engine.worker import Worker
from draftgate.serving import wire
from draftgate.serving.metrics import Metrics
from draftgate.serving.peers import Peers
from draftgate.serving.repository import read_parameters
from draftgate.serving.sender import FINAL, Sender, Stream
from draftgate.serving.signature import answers_to

_CLOSE_SECONDS = 8  # a stalled engine must not hold up an unload


class Speculator:
    def initialize(self, args: dict[str, str]) -> None:
        config, name = json.loads(args["model_config"]), args["model_instance_name"]
        (group,) = config["instance_group"]
        index = int(name.rpartition("_")[2]) if group["count"] > 1 else 0
        options, limits = read_parameters(args["model_config"])
        options = for_instance(options, index)
        draft, target = open_pair(options)
        engine = load_engine(draft, target, options, limits, progress.to_log, adaptive=True)
        engine.prepare_grammars()
        warn_if_thinking_greedily(engine, target.name)
        self._streams = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._served = as_served(draft, options).quantization | {
            "draft": draft.name if draft else NO_DRAFT,
            "target": target.name,
            "presets": list(engine.terms.policy.presets),
            "max_prompt_bytes": limits.max_prompt_bytes,
            "streams": self._streams,
        }
        self._worker = Worker(engine, limits.stall_seconds)
        self._metrics = Metrics(name, engine)
        self._sender = Sender(self._metrics, lambda: self._worker.outage)
        self._peers = Peers(args["model_name"], index, group["count"], self._answer)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            channel = request.get_response_sender()
            try:
                self._accept(wire.read_settings(request), channel)
            except Exception as error:  # raising would fail every request in this call
                channel.send(wire.error_response(error), FINAL)

    def finalize(self) -> None:
        self._peers.close()
        self._worker.close(_CLOSE_SECONDS)
        self._sender.close()
        self._metrics.close()

    def _accept(self, settings: dict[str, Any], channel: Any) -> None:
        stop, health = settings.pop("stop", False), settings.pop("health", False)
        if not isinstance(stop, bool):
            raise RequestError("stop", "must be true or false; text to stop at goes in stop_words")
        if stop or health:
            channel.send(
                wire.tensors_response(self._stop(settings["id"]) if stop else self._probe()), FINAL
            )
            return
        try:
            self._start(settings, Stream(channel))
        except DraftgateError as error:
            self._metrics.refused(error)
            raise

    def _start(self, settings: dict[str, Any], stream: Stream) -> None:
        if outage := self._worker.outage:
            raise UnhealthyError(outage)
        prompt = settings.pop("input_ids", None)
        if not isinstance(prompt, list):
            raise RequestError("input_ids", "is required, as a tensor")
        if not self._streams and settings.pop("stream", False):
            raise RequestError("stream", "must be false: these models were set up with --unary")
        if not self._streams and answers_to(settings) > 1:
            raise RequestError("num_return_sequences", "must be 1: these models are --unary")
        generation = self._worker.submit(prompt, settings, partial(self._sender.deliver, stream))
        self._sender.watch(stream, generation.cancel)

    def _stop(self, request_id: str) -> dict[str, str]:
        check_cancellable(request_id)
        if not any(self._peers.ask_all({"cancel": request_id}, if_silent=False)):
            raise RequestError("id", "no request with this id is in flight")
        return {"text_output": "", "finish_reason": "cancelled"}

    def _probe(self) -> dict[str, Any]:
        for problem in self._peers.ask_all({}, if_silent="an instance does not answer"):
            if problem:
                raise UnhealthyError(problem)
        return {"text_output": "ok", "finish_reason": "stop", "receipt": self._served}

    def _answer(self, question: dict[str, Any]) -> Any:
        if "cancel" in question:
            return self._worker.engine.cancel(question["cancel"])
        return self._worker.problem
