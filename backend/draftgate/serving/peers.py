"""Lets the instances of one Triton model ask each other a question.

Triton gives a request to whichever instance it likes, so a `stop` or a health probe has to reach the
others from there. Each instance is a process of its own.
"""

import os
from typing import Any

from draftgate.serving.local_socket import Answerer, Answering, ask


class Peers:
    def __init__(self, group: str, index: int, count: int, answer: Answerer) -> None:
        self._names = [f"{os.getppid()}-{group}-{each}" for each in range(count)]
        self._own, self._answer = self._names[index], answer
        self._server = Answering(self._own, answer) if count > 1 else None

    def ask_all(self, question: dict[str, Any], if_silent: Any) -> list[Any]:
        """Every instance's answer, this one's included."""
        return [
            self._answer(question) if name == self._own else ask(name, question, if_silent)
            for name in self._names
        ]

    def close(self) -> None:
        if self._server:
            self._server.close()
