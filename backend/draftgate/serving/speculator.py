"""The `speculator` model. It only hands requests on: the engine and the sender have their own threads."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from draftgate.admission.request import AdmissionConfig, Request
from draftgate.assembly.loading import (
    as_served,
    for_instance,
    load_engine,
    warn_if_thinking_greedily,
)
from draftgate.assembly.pairing import open_pair
from draftgate.base import progress
from draftgate.base.errors import DraftgateError, RequestError, UnauthorizedError, UnhealthyError
from draftgate.base.options import NO_DRAFT
from draftgate.engine.core import check_cancellable
from draftgate.engine.thread import EngineThread
from draftgate.serving import access, wire
from draftgate.serving.caller import GATE_ASKS, GATE_REFUSAL, Caller
from draftgate.serving.control import Apply, Controlled
from draftgate.serving.log_file import check_writable
from draftgate.serving.metrics import Metrics
from draftgate.serving.peers import Peers
from draftgate.serving.repository import read_parameters
from draftgate.serving.request_log import Entry, RequestLog
from draftgate.serving.sender import Sender, Stream
from draftgate.serving.signature import PROMPT_INPUTS, answers_to
from draftgate.serving.sizes import check_echoed_count, largest_body

_FOR_LOG_ALONE = set(PROMPT_INPUTS) - {"tools"}
_STOPPING = "the server is stopping"
_OPENAIS_TEMPERATURE = 1.0
_CLOSE_SECONDS = 8  # a stalled engine must not hold up an unload


class Speculator:
    def initialize(self, args: dict[str, str]) -> None:
        config, name = json.loads(args["model_config"]), args["model_instance_name"]
        (group,) = config["instance_group"]
        index = int(name.rpartition("_")[2]) if group["count"] > 1 else 0
        options, limits = read_parameters(args["model_config"])
        options = for_instance(options, index)
        check_writable(limits.request_log)
        draft, target = open_pair(options)
        engine = load_engine(draft, target, options, limits, progress.to_log, adaptive=True)
        engine.prepare_grammars()
        warn_if_thinking_greedily(engine, target.name)
        self._streams = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._models: dict[str, str | None] = as_served(draft, options).quantization | {
            "draft": draft.name if draft else NO_DRAFT,
            "target": target.name,
            "revision": target.commit,
            "draft_revision": draft.commit if draft else None,
        }
        self._draining = False
        self._engine, self._worker = engine, EngineThread(engine, limits.stall_seconds)
        self._metrics = Metrics(name, engine)
        self._log = RequestLog(limits.request_log, self._metrics.lost_log_line)
        self._logs_text = limits.log_text
        self._sender = Sender(self._metrics, self._log, lambda: self._worker.outage)
        self._peers = Peers(args["model_name"], index, group["count"], self._answer)
        self._controlled = Controlled(self._reread, self._metrics.reloaded, self._drain)
        # A full collection would walk all that torch and transformers made, and stall every stream.
        gc.collect()
        gc.freeze()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            stream = Stream(request.get_response_sender(), Entry())
            try:
                self._accept(request, stream)
            except Exception as error:  # raising would fail every request in this call
                stream.responder.send(wire.error_response(error), wire.FINAL)

    def is_ready(self) -> bool:
        """Newer Tritons ask this for their own readiness routes."""
        return not (self._draining or self._worker.problem)

    def finalize(self) -> None:
        self._controlled.close()
        self._peers.close()
        self._worker.close(_CLOSE_SECONDS)
        self._sender.close()
        self._log.close()
        self._metrics.close()

    def _accept(self, request: Any, stream: Stream) -> None:
        entry = stream.entry
        with self._recording_refusal(entry):
            entry.caller, parameters = wire.read_parameters(request)
            with suppress(UnauthorizedError):  # a probe needs no key
                entry.key = self._engine.admission.policy_and_keys.key_of(entry.caller.secret)
            inputs = wire.read_inputs(request)
            if self._logs_text:
                entry.prompt = {name: inputs[name] for name in PROMPT_INPUTS if name in inputs}
                inputs = {name: each for name, each in inputs.items() if name not in _FOR_LOG_ALONE}
            settings = wire.settings_of(inputs, parameters, request.request_id())
            stop, health = settings.pop("stop", False), settings.pop("health", False)
            if not isinstance(stop, bool):
                raise RequestError(
                    "stop", "must be true or false; text to stop at goes in stop_words"
                )
            if health and settings.get(GATE_ASKS) == "refuse":
                raise DraftgateError.from_wire(str(settings.get(GATE_REFUSAL)))
            if not (stop or health):
                self._start(settings, stream)
                return
        outputs = self._stop(settings["id"], entry) if stop else self._probe(settings, entry)
        stream.responder.send(wire.tensors_response(outputs), wire.FINAL)

    @contextmanager
    def _recording_refusal(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._metrics.refused(error)
            entry.fail(error)
            self._log.write(entry)
            raise

    def _start(self, settings: dict[str, Any], stream: Stream) -> None:
        admission = self._terms_of(stream.entry.caller)
        if outage := _STOPPING if self._draining else self._worker.outage:
            raise UnhealthyError(outage)
        prompt = settings.pop("input_ids", None)
        if not isinstance(prompt, list):
            raise RequestError("input_ids", "is required, as a tensor")
        if not self._streams and settings.pop("stream", False):
            raise RequestError("stream", "must be false: these models were set up with --unary")
        if not self._streams and answers_to(settings) > 1:
            raise RequestError("num_return_sequences", "must be 1: these models are --unary")
        request = Request.admit(prompt, settings, admission)
        if not request.settings.exclude_input_in_output:
            check_echoed_count(len(prompt), request.settings.num_return_sequences)
        stream.entry.settings = request.receipt_fields()
        generation = self._worker.enqueue(request, partial(self._sender.deliver, stream))
        self._sender.watch(stream, generation.cancel)

    def _terms_of(self, caller: Caller) -> AdmissionConfig:
        """Raises UnauthorizedError."""
        admission = self._engine.admission
        if key := access.key_of(caller, admission.policy_and_keys):
            admission = admission.for_key(key)
        if caller.port != "openai":
            return admission
        # OpenAI's clients expect sampling when they send no temperature, and Triton's expect none.
        usual = self._engine.pair.sampling_defaults.get("temperature", _OPENAIS_TEMPERATURE)
        allowed = admission.policy.range_of("temperature")
        usual = max(allowed.min or 0, usual if allowed.max is None else min(usual, allowed.max))
        return replace(
            admission, policy=admission.policy.with_fallback_defaults({"temperature": usual})
        )

    def _stop(self, request_id: str, entry: Entry) -> dict[str, str]:
        key = access.key_of(entry.caller, self._engine.admission.policy_and_keys)
        check_cancellable(request_id)
        if not any(self._peers.ask_all({"cancel": request_id, "key": key}, if_silent=False)):
            raise RequestError("id", "no request with this id is in flight")
        return {"text_output": "", "finish_reason": "cancelled"}

    def _probe(self, settings: dict[str, Any], entry: Entry) -> dict[str, Any]:
        """A health probe, or a question of the gate's. Only one who has a key learns what is served."""
        admission, asks = self._engine.admission, settings.get(GATE_ASKS)
        if asks == "abandon" and entry.caller.ticket:
            self._peers.ask_all({"abandon": entry.caller.ticket}, if_silent=None)
        if not asks:
            for problem in self._peers.ask_all({}, if_silent="an instance does not answer"):
                if problem:
                    raise UnhealthyError(problem)
        limits, keyed = admission.limits, access.needs_key(admission.policy_and_keys)
        served: dict[str, Any] = {
            "streams": self._streams,
            "keyed": keyed,
            "max_prompt_bytes": limits.max_prompt_bytes,
            "max_body_bytes": largest_body(limits.max_prompt_bytes, limits.max_guide_bytes),
        }
        if asks == "describe" or not keyed:
            own = self._terms_of(entry.caller)
            served |= self._models | {
                "key": own.key,
                "presets": own.presets,
                "max_requests": own.policy.max_requests,
            }
        return {"text_output": "ok", "finish_reason": "stop", "receipt": served}

    def _answer(self, question: dict[str, Any]) -> Any:
        match question:
            case {"cancel": request_id, "key": key}:
                return self._engine.cancel(request_id, key)
            case {"abandon": ticket}:
                self._sender.abandon(ticket)
        return _STOPPING if self._draining else self._worker.problem

    def _reread(self) -> tuple[str | None, Apply]:
        admission = self._engine.reread_admission()
        return admission.policy.name, partial(setattr, self._engine, "admission", admission)

    def _drain(self, cancel: bool) -> int:
        self._draining = True
        if cancel:
            self._engine.cancel_all()
        return self._sender.open_streams + self._log.unwritten
