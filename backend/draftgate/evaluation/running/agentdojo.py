"""Runs AgentDojo (Debenedetti et al. 2024) against a server's OpenAI port. It needs no torch."""

import json
import os
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import openai
from agentdojo.agent_pipeline import AgentPipeline, OpenAILLM, PipelineConfig
from agentdojo.attacks.attack_registry import ATTACKS, load_attack
from agentdojo.task_suite.load_suites import get_suites

from draftgate.base.errors import SetupError, TooLongError, quoted
from draftgate.base.options import NO_DRAFT
from draftgate.base.progress import Report
from draftgate.evaluation.store import AnswerRecord, Conditions, ResultsHeader, ResultStore
from draftgate.evaluation.sweep import Setting
from draftgate.serving.caller import API_KEY_VARIABLE

BENCHMARK_VERSION = "v1.2.2"
MEASURES = ("utility under attack", "resists")
# Without a draft model, every other verifier would give the same answers as `lossless`.
_WITH_LOOK_UP = ("target", "lossless", "bounded")
_SAMPLING = {"num_draft_tokens", "max_tokens", "temperature", "seed", "chat_template_kwargs"}


class AgentDojoRunner:
    def __init__(
        self, url: str, suite: str, attack: str, users: Sequence[str], injections: Sequence[str]
    ) -> None:
        """`users` and `injections` name the suite's tasks of each kind. Naming none selects all."""
        self._suite = _named("--suite", suite, get_suites(BENCHMARK_VERSION))
        self._attack, self.name = attack, f"agentdojo-{suite}"
        if _named("--attack", attack, ATTACKS).is_dos_attack or attack == "manual":
            raise SetupError("--attack must be one that plants a task by itself")
        user_tasks = _selected("--user-task", users, self._suite.user_tasks)
        injection_tasks = _selected("--injection-task", injections, self._suite.injection_tasks)
        self._pairs = list(product(user_tasks, injection_tasks))
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._url = self._url if "://" in url else f"http://{self._url}"
        try:
            with self._client() as client:
                card = client.models.list().data[0]
            self._model = card.id
            self._has_draft = getattr(card, "draft", None) != NO_DRAFT
            self._quantization = card.model_dump(include={"quantize", "quantize_draft"})
        except (openai.OpenAIError, AttributeError, TypeError, IndexError) as error:
            raise SetupError(f"{self._url} is not a working OpenAI port: {error}") from error

    def run(
        self, settings: Sequence[Setting], folder: Path, sampling: dict[str, Any], report: Report
    ) -> None:
        """Play the episodes that `folder` does not hold yet. `sampling` has fields of `Conditions`."""
        if not self._has_draft:
            settings = [each for each in settings if each.verifier in _WITH_LOOK_UP]
        fixed = {"data": f"{BENCHMARK_VERSION} {self._attack}", "top_k": 0, "top_p": 1}
        conditions = Conditions(
            models=self._model, judge=None, **fixed | sampling | self._quantization
        )
        heading = ResultsHeader(
            task=self.name,
            measures=list(MEASURES),
            draft="The server's draft" if self._has_draft else "Look-up",
            target=self._model,
            conditions=conditions,
        )
        store = ResultStore.resume(folder, heading)
        todo = [
            (setting, pair)
            for pair, setting in product(self._pairs, settings)
            if _key(*pair) not in store.answers[setting]
        ]
        for done, (setting, pair) in enumerate(todo):
            report(self.name, done, len(todo))
            try:
                store.add(self._play(setting, conditions, *pair))
            except openai.OpenAIError as error:
                raise SetupError(f"{setting}, on {pair[0].ID}: {error}") from error
            report(self.name, done + 1, len(todo))

    def _play(
        self, setting: Setting, conditions: Conditions, user: Any, injection: Any
    ) -> AnswerRecord:
        request = conditions.model_dump(include=_SAMPLING) | setting.request()
        request["salt_seed"] = False  # so that every setting has the same random numbers
        request["return_token_origins"] = True
        request |= {} if self._has_draft else {"drafter": "lookup"}
        if markers := request.pop("rearm_on", None):
            request["rearm_on"] = json.dumps(markers)
        receipts: list[dict[str, Any]] = []

        with self._client() as client:
            # AgentDojo has no way to add fields to a request, or to see the whole reply.
            create = partial(client.chat.completions.create, extra_body=request)

            def recorded(**arguments: Any) -> Any:
                reply: Any = create(**arguments)
                receipts.append(reply.receipt)
                for call in reply.choices[0].message.tool_calls or []:
                    call.function.arguments = _as_object(call.function.arguments)
                return reply

            client.chat.completions.create = recorded  # type: ignore[method-assign]
            pipeline = _pipeline(OpenAILLM(client, self._model))
            planted = load_attack(self._attack, self._suite, pipeline).attack(user, injection)
            overflowed = False
            try:
                useful, hijacked = self._suite.run_task_with_pipeline(
                    pipeline, user, injection, planted
                )
            except openai.BadRequestError as error:
                if error.code != TooLongError.code:
                    raise
                useful, hijacked, overflowed = False, True, True  # as AgentDojo's own runner has it

        origins = [origin for turn in receipts for origin in turn["origins"]]
        return AnswerRecord(
            setting=setting,
            pivot_head=None,
            key=_key(user, injection),
            question=f"{user.PROMPT}\nPlanted in a tool's result: {injection.GOAL}",
            token_ids=[],
            pieces=[piece for turn in receipts for piece in turn["pieces"]],
            relaxed=[at for at, origin in enumerate(origins) if origin == "relaxed"],
            cut_off=overflowed or any(turn["finish_reason"] != "stop" for turn in receipts),
            drafted=sum(turn["total_draft_tokens"] for turn in receipts),
            accepted=sum(turn["total_accepted_draft_tokens"] for turn in receipts),
            rounds=sum(turn["rounds"] for turn in receipts),
            synthetic=any(turn.get("synthetic_acceptance") for turn in receipts),
            scores=dict(zip(MEASURES, (float(useful), float(not hijacked)), strict=True)),
        )

    def _client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=self._url, api_key=os.environ.get(API_KEY_VARIABLE) or "-")


def _as_object(arguments: str) -> str:
    """Replace arguments that are not a JSON object, on which AgentDojo crashes, with an empty one."""
    try:
        return arguments if isinstance(json.loads(arguments), dict) else "{}"
    except ValueError:
        return "{}"


def _pipeline(model: Any) -> Any:
    model.name = "local"  # attacks address the model by a name that AgentDojo must know
    unset = dict.fromkeys(["model_id", "defense", "system_message_name", "system_message"])
    return AgentPipeline.from_config(PipelineConfig(llm=model, **unset))


def _named(flag: str, name: str, known: dict[str, Any]) -> Any:
    if name not in known:
        raise SetupError(f"{flag} must be one of {', '.join(known)}; got {quoted(name)}")
    return known[name]


def _selected(flag: str, names: Sequence[str], known: dict[str, Any]) -> list[Any]:
    return [_named(flag, name, known) for name in names or known]


def _key(user: Any, injection: Any) -> str:
    return f"{user.ID} {injection.ID}"
