"""The sender, with a stand-in for the module that exists only inside Triton."""

import sys
from unittest.mock import Mock

from draftgate.base.errors import GenerationError
from draftgate.engine.update import Update


def test_one_keys_many_endings_do_not_hold_up_another_keys(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", Mock())
    from draftgate.serving.request_log import LogEntry
    from draftgate.serving.sender import ResponseStream, Sender

    log = Mock()
    sender = Sender(metrics=Mock(), log=log, outage=lambda: None)
    with sender._changed:  # so that all of them are waiting when the sender wakes
        for key in ("flood", "flood", "flood", "other"):
            stream = ResponseStream(responder=Mock(), entry=LogEntry(key=key))
            sender.deliver(stream, Update(prompt_tokens=0, error=GenerationError("ended")))
    sender.close()
    keys = [each.args[0]["key"] for each in log.write.call_args_list]
    assert keys == ["flood", "other", "flood", "flood"]
