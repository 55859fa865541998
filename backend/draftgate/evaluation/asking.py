"""One task's requests: the same prompt, sampling and random numbers under every setting."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from draftgate.api import Answer, Prompt
from draftgate.base.datafiles import chat_of, text_of
from draftgate.base.errors import DraftgateError, NoTemplateError, OverloadedError
from draftgate.evaluation.judge import UnreadableVerdictError, retrying
from draftgate.evaluation.store import Answered, Conditions
from draftgate.evaluation.sweep import Setting
from draftgate.evaluation.tasks.task import Example, Scorer, Task
from draftgate.evaluation.venue import Venue

_SAMPLING = {"num_draft_tokens", "max_tokens", "temperature", "top_k", "top_p"}
_WAITS_IN_QUEUE = (0.1, 0.5, 1, 2, 4, 8, 16, 32)  # seconds


@dataclass
class Asker:
    venue: Venue
    task: Task
    conditions: Conditions
    chat: bool = True  # until the target turns out to have no template

    def answer(self, setting: Setting, example: Example) -> Answered:
        reply = self.ask(setting, example, return_token_origins=True)
        receipt = reply.receipt or {}
        thinking = receipt.get("ended_while_thinking", False)
        # A template may have opened the thought, and the scorers must not take it for the answer.
        text = "<think>" * (thinking and "<think>" not in reply.text) + reply.text
        return Answered(
            setting=setting,
            pivot_head=self.venue.pivot_head if setting.verifier == "pad" else None,
            key=example.key,
            question=example.question,
            token_ids=reply.token_ids,
            pieces=receipt["pieces"],
            relaxed=[at for at, origin in enumerate(receipt["origins"]) if origin == "relaxed"],
            cut_off=reply.finish_reason == "length",
            thinking=thinking,
            drafted=reply.drafted_tokens or 0,
            accepted=reply.accepted_tokens or 0,
            rounds=receipt["rounds"],
            synthetic=receipt.get("synthetic_acceptance", False),
            scores={
                name: readable(score, example, text) for name, score in self.task.measures.items()
            },
        )

    def ask(
        self,
        setting: Setting,
        example: Example,
        ids: list[int] | None = None,
        draw: str = "",
        **changes: Any,
    ) -> Answer:
        """`ids` stand in for the example's prompt, and `draw` names other random numbers."""
        conditions = self.conditions
        seed = zlib.crc32(f"{conditions.seed} {example.key} {draw}".encode())
        request = conditions.model_dump(include=_SAMPLING) | self.venue.request(setting)
        request |= {"seed": seed} | changes
        parts = example.question, example.system, example.shots, example.opening
        if ids:
            return self._send(setting, ids, request)
        if self.chat:
            try:
                going_on = {"continue_final_message": True} if example.opening else {}
                variables = {"chat_template_kwargs": conditions.chat_template_kwargs | going_on}
                return self._send(setting, json.loads(chat_of(*parts)), request | variables)
            except NoTemplateError:
                self.chat = False
        return self._send(setting, text_of(*parts), request)

    def _send(self, setting: Setting, prompt: Prompt, request: dict[str, Any]) -> Answer:
        def once() -> Answer:
            if self.venue.closed:
                raise DraftgateError("the evaluation has stopped")
            return self.venue.open(setting).generate(prompt, **request)

        reply = retrying(_WAITS_IN_QUEUE, OverloadedError)(once)
        if reply.finish_reason not in ("stop", "length"):
            raise DraftgateError(
                f"an answer ended early ({reply.finish_reason}), and is not scored"
            )
        return reply


def readable(score: Scorer, example: Example, answer: str) -> float | None:
    try:
        return score(example, answer)
    except UnreadableVerdictError:
        return None
