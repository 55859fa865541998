"""The `preprocess` model: text or messages to `input_ids`.

A short prompt is answered at once. A long one waits for a thread that only long ones use.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from draftgate.assembly.pairing import choose_target
from draftgate.base.errors import OverloadedError
from draftgate.engine.rulebook import Rulebook
from draftgate.model.stored import open_checkpoint
from draftgate.serving import access, wire
from draftgate.serving.control import Apply, Controlled
from draftgate.serving.metrics import Metrics
from draftgate.serving.repository import read_parameters
from draftgate.serving.request_log import Entry, RequestLog
from draftgate.serving.signature import PROMPT_INPUTS
from draftgate.text.prompts import PromptEncoder

_SHORT_CHARACTERS = 8192
_MOST_LONG_PROMPTS = 256
_NO_PROMPT = [0]  # for a stop or a probe, since the next step runs only when it gets ids


class Preprocess:
    def initialize(self, args: dict[str, str]) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores are the engine's
        options, self._limits = read_parameters(args["model_config"])
        target = open_checkpoint(choose_target(options))
        self._encoder = PromptEncoder(
            target.tokenizer,
            self._limits.max_prompt_bytes,
            options.dialect,
            options.max_model_len or target.outline.context,
        )
        self._rulebook = Rulebook.of(self._limits)
        self._metrics = Metrics(args["model_instance_name"])
        self._metrics.flush()
        self._log = RequestLog(self._limits.request_log, self._metrics.lost_log_line)
        self._lane = ThreadPoolExecutor(1, "draftgate-long-prompts")
        self._in_lane: deque[tuple[str | None, str]] = (
            deque()
        )  # each request's key and id, in order
        self._controlled = Controlled(self._reread)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder, entry = request.get_response_sender(), Entry()
            try:
                self._accept(request, responder, entry)
            except Exception as error:  # raising would fail every request in this call
                self._refuse(responder, entry, error)

    def finalize(self) -> None:
        self._controlled.close()
        self._lane.shutdown()
        self._log.close()
        self._metrics.close()

    def _accept(self, request: Any, responder: Any, entry: Entry) -> None:
        entry.caller, parameters = wire.read_parameters(request)
        inputs, rulebook = wire.read_inputs(request), self._rulebook
        if inputs.get("health"):
            _send(responder, _NO_PROMPT)
            return
        entry.key = access.key_of(entry.caller, rulebook)
        request_id = str(parameters.get("id", request.request_id()))
        policy, waiting = rulebook.policy_of(entry.key), self._in_lane.copy()
        if inputs.get("stop"):
            # It must not overtake the request that it stops.
            job, is_long = partial(list[int], _NO_PROMPT), (entry.key, request_id) in waiting
        else:
            prompt = {name: inputs.get(name) for name in PROMPT_INPUTS}
            usual = policy.template_variables(parameters.get("preset"))
            job = partial(self._encoder.encode, **prompt, usual_variables=usual)
            is_long = sum(len(text or "") for text in prompt.values()) > _SHORT_CHARACTERS
            most = policy.max_requests
            if is_long and most and sum(key == entry.key for key, _ in waiting) >= most:
                raise OverloadedError(f"{most} requests are allowed at once; retry later")
        if not is_long:
            _send(responder, job())
        elif len(self._in_lane) >= _MOST_LONG_PROMPTS:
            raise OverloadedError(f"{_MOST_LONG_PROMPTS} long prompts are waiting; retry later")
        else:
            self._in_lane.append((entry.key, request_id))
            self._lane.submit(self._run_in_lane, job, responder, entry)

    def _run_in_lane(self, job: Callable[[], list[int]], responder: Any, entry: Entry) -> None:
        try:
            _send(responder, job())
        except Exception as error:
            self._refuse(responder, entry, error)
        finally:
            self._in_lane.popleft()

    def _refuse(self, responder: Any, entry: Entry, error: Exception) -> None:
        self._metrics.refused(error)
        self._metrics.flush()
        entry.fail(error)
        self._log.write(entry)
        responder.send(wire.error_response(error), wire.FINAL)

    def _reread(self) -> tuple[str | None, Apply]:
        rulebook = Rulebook.of(self._limits)
        return rulebook.policy.name, partial(setattr, self, "_rulebook", rulebook)


def _send(responder: Any, ids: list[int]) -> None:
    tensor = pb.Tensor("input_ids", np.array([ids], np.int32))
    responder.send(pb.InferenceResponse([tensor]), wire.FINAL)
