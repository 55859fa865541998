"""The engine. `submit` and `cancel` are for any thread; `step` belongs to one."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from draftgate.base.errors import GenerationError, RequestError, SetupError
from draftgate.base.fallbacks import Fallbacks
from draftgate.base.options import DEFAULT_DRAFT_TOKENS, Limits, ModelOptions
from draftgate.drafters.protocol import Followed, Kit
from draftgate.drafters.registry import usable
from draftgate.engine.costs import Costs
from draftgate.engine.generation import Generation, Listener
from draftgate.engine.intake import Intake
from draftgate.engine.log_probs import score_chunk
from draftgate.engine.pacer import Pacer
from draftgate.engine.policy import Policy
from draftgate.engine.request import Request, Terms
from draftgate.engine.round import Speculator
from draftgate.engine.rulebook import empty_policy_warning
from draftgate.engine.scheduler import Plan, Scheduler, Sequence
from draftgate.engine.update import Update
from draftgate.runners.pages import Chunk, PagePool
from draftgate.runners.protocol import Batch, Runner, Want
from draftgate.runners.relay import Relay
from draftgate.runners.timing import measure_curve
from draftgate.text.streaming import Vocabulary
from draftgate.verify.block import PivotScorer
from draftgate.verify.brief import House
from draftgate.verify.referee import MakeReferee, PlainReferee
from draftgate.verify.rules.pad import USUAL_SIGMA

MIN_CANCELLABLE_ID = 16  # characters; a shorter id could be guessed by another client
_SCORED_AT_ONCE = 64  # tokens of a prompt, each of which takes a row of logits
_NAP_SECONDS = 0.002

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    """The loaded models."""

    target: Runner
    draft: Runner | None
    vocabulary: Vocabulary
    pivot_scorer: PivotScorer | None = None
    random_weights: bool = False
    referee: MakeReferee = PlainReferee
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    relay: Relay | None = None  # if the draft is an EAGLE-3 head
    pivot_sigma: float = USUAL_SIGMA


class Occupancy(NamedTuple):
    running_requests: int
    waiting_requests: int
    target_pages_in_use: int
    draft_pages_in_use: int
    kv_cache_use: float  # of the fuller cache


class Engine:
    def __init__(self, pair: Pair, options: ModelOptions, limits: Limits) -> None:
        self.pair = pair
        device = pair.target.device
        prefill_tokens = options.prefill_tokens or (2048 if device.type == "cuda" else 256)
        kit = Kit(pair.draft, options.prefix_reuse, prefill_tokens, pair.relay)
        kinds = usable(bool(pair.draft), bool(pair.relay))
        self.drafters = {name: kind(kit) for name, kind in kinds.items()}
        self.terms = Terms.of(
            limits,
            pair.target.capacity.context,
            pair.vocabulary.size,
            bool(pair.pivot_scorer),
            tuple(self.drafters),
            pair.sampling_defaults,
            pair.pivot_sigma,
        )
        openers = torch.zeros(pair.vocabulary.size, dtype=torch.bool)
        if self.terms.policy.strict_tool_calls:
            openers[pair.vocabulary.call_openers] = True
        house = House(pair.vocabulary.size, pair.pivot_scorer, openers.to(device))
        self._speculator = Speculator(pair.target, [*self.drafters.values()], house, pair.referee)
        pages = PagePool(pair.target.capacity, options.prefix_reuse)
        self._scheduler = Scheduler(
            pages, self.drafters.values(), options.max_batch_size, prefill_tokens
        )
        # A GPU works apart from the host, which can then do its own work during a round.
        self.overlaps = device.type != "cpu"
        self._unreported: list[Generation] = []
        self._caches = [pages, *(each.cache for each in self.drafters.values() if each.cache)]
        self._prefilled = 0  # their tokens, as of the last round
        self._pacer = Pacer(self.drafters)
        self._server_facts: dict[str, Any] = dict(options.quantization)
        if pair.random_weights:
            self._server_facts["synthetic_acceptance"] = True

        self.failures_in_a_row = 0
        self.launch_seconds = 0.0  # spent on launching rounds, for `bench`
        self.batch_sizes: deque[int] = deque(maxlen=4096)  # of recent rounds, for the metrics

        self._generations = Intake(pair.vocabulary, options.max_batch_size + limits.max_queue)

    def adapt(self) -> None:
        """Time the passes, and from now on choose k for the requests that leave it open."""
        most = self._scheduler.max_batch_size
        batches = [1 << power for power in range(most.bit_length())]
        blocks = [(1, 1), (1, 2), *((rows, width) for rows in batches for width in (4, 6))]
        verify = measure_curve(self.pair.target, Want.ALL, blocks)
        for drafter in self.drafters.values():
            drafter.measure(most)
        self._pacer.adapt(Costs(verify), padded=self.pair.target.capturable)
        self.terms = replace(self.terms, adaptive=True)

    def reread_terms(self) -> Terms:
        """From the operator's files, to be assigned to `terms`. Raises SetupError."""
        terms, path = self.terms.reread(), self.terms.limits.policy
        # More likely caught half-written than meant.
        warning = empty_policy_warning(terms.limits, terms.policy)
        if warning and not self.terms.policy.is_empty:
            raise SetupError(warning)
        if terms.policy.strict_tool_calls != self.terms.policy.strict_tool_calls:
            raise SetupError(f"the policy {path}: strict_tool_calls changes only at a restart")
        return terms

    def prepare_grammars(self) -> None:
        """Otherwise the first request with a grammar does this, and holds the others up for a moment."""
        _ = self._generations.compiler, self.pair.vocabulary.index

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def occupancy(self) -> Occupancy:
        scheduler = self._scheduler
        running = len(scheduler.running)
        waiting = max(0, len(self._generations) - running)
        use = max(pool.in_use / pool.capacity.pages for pool in self._caches)
        drafters_use = sum(pool.in_use for pool in self._caches[1:])
        return Occupancy(running, waiting, scheduler.target.in_use, drafters_use, use)

    def submit(
        self,
        prompt: list[int],
        settings: Mapping[str, Any],
        listener: Listener,
        until_rejection: bool = False,
        terms: Terms | None = None,
    ) -> Generation:
        """Raises RequestError, or promises the listener exactly one final update for each answer.

        `until_rejection` ends the request at its first rejected draft, and describes that draft.
        `terms` are those of its key, if it has one.
        """
        request = Request.admit(prompt, settings, terms or self.terms)
        return self.enqueue(request, listener, until_rejection)

    def enqueue(
        self, request: Request, listener: Listener, until_rejection: bool = False
    ) -> Generation:
        """As `submit`, for a request that has been admitted."""
        parts = request, self.pair.vocabulary, listener, self._server_facts
        first = Generation(*parts, until_rejection)
        others = range(1, request.settings.num_return_sequences)
        self._generations.put(
            [first, *(Generation(*parts, until_rejection, first) for _ in others)]
        )
        return first

    def cancel(self, request_id: str, key: str | None = None) -> bool:
        """Returns whether a request had this id and this key."""
        check_cancellable(request_id)
        own = [each for each in self._generations.in_flight() if each.request.terms.key == key]
        found = [each for each in own if each.request.settings.id == request_id]
        for generation in found:
            generation.cancel()
        return bool(found)

    def cancel_all(self) -> None:
        for generation in self._generations.in_flight():
            generation.cancel()

    def warm_up(self) -> None:
        """Compile the common kernels now, and fail now if the models cannot run at all."""
        on_gpu, context = self.pair.target.device.type == "cuda", self.terms.context
        prompt = [1] * min(64 if on_gpu else 2, context // 2)
        settings = {
            "max_tokens": min(3 if on_gpu else 1, context - len(prompt)),
            "ignore_eos": True,
        }
        usual = min(DEFAULT_DRAFT_TOKENS, self.terms.largest_k)
        terms = replace(self.terms, policy=Policy())  # which is for clients
        for k in (0, usual) if on_gpu else (usual,):
            ended: list[Update] = []
            request = Request.admit(prompt, settings | {"num_draft_tokens": k}, terms)
            self.enqueue(request, ended.append)
            while self.busy:
                self.step()
            ended[0].result()
        self.batch_sizes.clear()

    @torch.inference_mode()
    def step(self) -> None:
        """Schedule, run, commit."""
        self._take_in()
        batch = {each: self._generations[each].request for each in self._scheduler.foreseen}
        suspects = list(batch)
        try:
            self._pacer.assign(batch, self._scheduler.stalled)
            plan = self._scheduler.plan()
            suspects = list(self._scheduler.running)  # those who still wait have lost nothing
            for sequence in suspects:
                self._generations[sequence].note_time("first_scheduled_time_ns")
            if plan.prefill or not plan.round:
                self._report_progress()  # no stream waits for another's prompt
            plan = self._score_prompts(plan)
            ready = self._catch_up(plan.round)
            mixed = ready and self.pair.target.mixes_prefill
            self._prefill([] if mixed else plan.prefill)
            self._round(ready, plan.prefill if mixed else [])
        except Exception as error:
            self._fail(suspects, error)

    def _score_prompts(self, plan: Plan) -> Plan:
        """Reads the prompts whose log-probabilities are wanted, and returns the rest of the plan."""
        target, chunks = self.pair.target, {each.holding: each for each in plan.prefill}
        width = (
            self.terms.limits.max_draft_tokens + 1 if target.capacity.linear else _SCORED_AT_ONCE
        )
        for sequence in [each for each in self._scheduler.running if each.scoring]:
            generation, start = self._generations[sequence], sequence.target.computed
            chunk = chunks.pop(sequence.target, Chunk(sequence.target, start, 0))
            sizes = width, self.pair.vocabulary.size, generation.request.settings.top_logprobs or 0
            generation.take_prompt_scores(start, score_chunk(target, chunk, *sizes))
            self._scheduler.target.filled([chunk])
            if generation.ended:
                self._report(generation)
        return Plan([*chunks.values()], [each for each in plan.round if each in self._generations])

    def _catch_up(self, sequences: list[Sequence]) -> list[Generation]:
        """Returns those whose drafters are ready. No drafter reads a prompt before it is needed."""
        behind: set[Followed] = set()
        for drafter in self.drafters.values():
            behind |= drafter.prefill([each for each in sequences if each.drafter is drafter])
        return [self._generations[each] for each in sequences if each not in behind]

    def _prefill(self, chunks: list[Chunk]) -> None:
        if chunks:
            self.pair.target.forward(Batch.reading(chunks, self.pair.target.device), Want.NONE)
            self._scheduler.target.filled(chunks)

    def _round(self, generations: list[Generation], chunks: list[Chunk]) -> None:
        """`chunks` are the target's prefill, for the same pass."""
        if not generations:
            return
        began = time.perf_counter()
        prefill = Batch.reading(chunks, self.pair.target.device) if chunks else None
        launched = self._speculator.launch(generations, prefill)
        self.launch_seconds += time.perf_counter() - began
        batch = {each.sequence: each.request for each in generations}
        if self.overlaps:
            self._report_progress()
            self._pacer.look_ahead(batch)
        results = launched.outcomes()
        seconds = time.perf_counter() - began

        self.failures_in_a_row = 0
        self.batch_sizes.append(len(generations))
        self._scheduler.target.filled(chunks)
        for generation, outcome in zip(generations, results, strict=True):
            generation.sequence.k = outcome.drafted
        # A GPU's round also waits for every prefill that was launched before it.
        before, self._prefilled = self._prefilled, sum(pool.prefilled for pool in self._caches)
        alone = self._prefilled == before if self.overlaps else not chunks
        accepted = [len(each.tokens) - 1 for each in results]
        self._pacer.observe(batch, accepted, seconds if alone else None)
        for generation, outcome in zip(generations, results, strict=True):
            self._scheduler.committed(generation.sequence, generation.commit(outcome))
            if self.overlaps and not generation.ended:
                self._unreported.append(generation)  # until the next round has been launched
            else:
                self._report(generation)

    def _report_progress(self) -> None:
        generations, self._unreported = self._unreported, []
        for generation in generations:
            if not generation.ended:
                generation.report()

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        _log.error("an engine step failed", exc_info=error)
        self.failures_in_a_row += 1
        for generation in [
            self._generations[each] for each in sequences if each in self._generations
        ]:
            generation.error = GenerationError(f"the engine failed: {error}")
            self._report(generation)

    def _take_in(self) -> None:
        """Queue what arrived, and end what was cancelled or is out of time."""
        arrivals, ended = self._generations.take(time.monotonic())
        self._scheduler.waiting.extend(arrivals)
        for generation in ended:
            self._report(generation)
        if self.busy and not (self._scheduler.running or self._scheduler.waiting):
            time.sleep(_NAP_SECONDS)  # only grammars are being compiled

    def _report(self, generation: Generation) -> None:
        # Its place is freed first, so that a client who hears "done" is never refused for it.
        if generation.ended:
            self._scheduler.remove(generation.sequence)
            self._generations.remove(generation)
        generation.report()


def check_cancellable(request_id: str) -> None:
    if len(request_id) < MIN_CANCELLABLE_ID:
        raise RequestError(
            "id", f"must have at least {MIN_CANCELLABLE_ID} characters to cancel a request"
        )
