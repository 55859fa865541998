"""The `speculator` model. It only hands requests on: the engine and the sender have their own threads."""

from functools import partial
from typing import Any

from draftgate import progress
from draftgate.engine.worker import Worker
from draftgate.errors import DraftgateError, RequestError
from draftgate.loading import load_engine
from draftgate.model.pairing import open_pair
from draftgate.serving import wire
from draftgate.serving.metrics import Gauges
from draftgate.serving.repository import read_parameters
from draftgate.serving.sender import FINAL, Sender, Stream


class Speculator:
    def initialize(self, args: dict[str, str]) -> None:
        try:
            options, limits = read_parameters(args["model_config"])
            engine = load_engine(
                *open_pair(options), options, limits, progress.to_log, adaptive=True
            )
        except DraftgateError as error:
            progress.failure_to_log(error)
            raise
        self._worker = Worker(engine)
        self._sender = Sender(Gauges(engine).refresh)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            channel = request.get_response_sender()
            try:
                self._accept(wire.read_settings(request), channel)
            except Exception as error:  # raising would fail every request in this call
                channel.send(wire.error_response(error), FINAL)

    def finalize(self) -> None:
        self._worker.close()
        self._sender.close()

    def _accept(self, settings: dict[str, Any], channel: Any) -> None:
        stop = settings.pop("stop", False)
        if not isinstance(stop, bool):
            raise RequestError("stop", "must be true or false; text to stop at goes in stop_words")
        if stop:
            self._worker.engine.cancel(settings["id"])
            done = {"text_output": "", "finish_reason": "cancelled"}
            channel.send(wire.tensors_response(done), FINAL)
            return
        prompt = settings.pop("input_ids", None)
        if not isinstance(prompt, list):
            raise RequestError("input_ids", "is required, as a tensor")
        stream = Stream(channel)
        generation = self._worker.submit(prompt, settings, partial(self._sender.deliver, stream))
        self._sender.watch(stream, generation.cancel)
