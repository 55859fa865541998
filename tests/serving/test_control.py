"""The control channel, with no server."""

import os
from contextlib import closing

import pytest

from draftgate.base import errors
from draftgate.serving import messages
from draftgate.serving.caller import ENVELOPE_PARAMETER, Caller
from draftgate.serving.control import ControlServer, send


def test_a_message_reaches_its_handler_and_a_reply_or_an_error_comes_back():
    def refuse(_):
        raise errors.SetupError("the policy is wrong")

    name = f"test-{os.getpid()}"
    handlers = {messages.Cancel: lambda each: each.request_id == "\ud800"}
    with closing(ControlServer(handlers | {messages.StageReload: refuse}, name)):
        assert send(name, messages.Cancel(request_id="\ud800", key=None)) is True
        assert send(name, messages.CheckHealth()) is None
        error = send(name, messages.StageReload())
        assert (type(error), str(error)) == (errors.SetupError, "the policy is wrong")
    assert "does not answer" in str(send(name, messages.CheckHealth()))


def test_a_caller_and_its_message_survive_the_way_through_triton():
    sent = Caller.from_headers("grpc", {"authorization": "Bearer s", "x-request-id": "name"})
    parameters = sent.parameters(message=messages.Abandon("call")) | {"top_k": 1}
    taken = Caller.from_parameters(parameters, "")
    assert (taken.secret, taken.request_id, parameters) == ("s", "name", {"top_k": 1})
    assert (taken.envelope.port, taken.envelope.call_id) == ("grpc", sent.envelope.call_id)
    assert taken.envelope.message == messages.Abandon("call")


@pytest.mark.parametrize(
    "envelope",
    [
        {"message": messages.Drain(cancel=True)},
        {"message": messages.Cancel(request_id="another's", key="another")},
        {"channel": "../control-1"},
        [],
    ],
)
def test_an_envelope_cannot_carry_an_operators_message_or_name_another_socket(envelope):
    with pytest.raises(errors.RequestError, match="is not a setting"):
        Caller.from_parameters({ENVELOPE_PARAMETER: messages.encode(envelope)}, "")


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("in ensemble 'ensemble', messages: must be JSON [invalid_request]", errors.RequestError),
        (errors.UnknownModelError("model", "is unknown").to_wire(), errors.UnknownModelError),
        ("Stub process 'speculator_0_0' is not healthy.", errors.OutageError),
        ("failed to parse the request JSON buffer", errors.UnparsedError),
        ("unexpected shape for input 'top_k'. Expected [-1,1], got [2]", errors.ServerError),
    ],
)
def test_our_errors_are_told_from_tritons_own(message, kind):
    assert type(errors.error_from_triton(message)) is kind
