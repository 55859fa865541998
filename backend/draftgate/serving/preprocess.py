"""The `preprocess` model: text or messages to `input_ids`."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from draftgate.assembly.pairing import choose_target
from draftgate.engine.policy import Policy
from draftgate.model.stored import open_checkpoint
from draftgate.serving import wire
from draftgate.serving.metrics import Metrics
from draftgate.serving.repository import read_parameters
from draftgate.serving.signature import PROMPT_INPUTS
from draftgate.text.prompts import PromptEncoder


class Preprocess:
    def initialize(self, args: dict[str, str]) -> None:
        options, limits = read_parameters(args["model_config"])
        tokenizer = open_checkpoint(choose_target(options)).tokenizer
        self._policy = Policy.of(limits)
        self._metrics = Metrics(args["model_instance_name"])
        self._encoder = PromptEncoder(tokenizer, limits.max_prompt_bytes, options.dialect)

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = [self._respond(request) for request in requests]
        self._metrics.flush()
        return responses

    def finalize(self) -> None:
        self._metrics.close()

    def _respond(self, request: Any) -> Any:
        try:
            inputs = wire.read_inputs(request)
            prompt = {name: inputs.get(name) for name in PROMPT_INPUTS}
            usual = self._policy.template_variables(wire.read_parameters(request).get("preset"))
            # A stop or a probe has no prompt, but the next step runs only when it gets ids.
            ids = (
                [0]
                if inputs.get("stop") or inputs.get("health")
                else self._encoder.encode(**prompt, usual_variables=usual)
            )
        except Exception as error:  # raising would fail every request in this call
            self._metrics.refused(error)
            return wire.error_response(error)
        return pb.InferenceResponse([pb.Tensor("input_ids", np.array([ids], np.int32))])
