"""The engine. `submit` and `cancel` are for any thread; `step` belongs to one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from draftgate.base.errors import GenerationError, OverloadedError, RequestError
from draftgate.base.options import DEFAULT_DRAFT_TOKENS, Limits, ModelOptions
from draftgate.engine.generation import Generation, Listener
from draftgate.engine.inputs import prefill_batch, round_arrays, with_extents
from draftgate.engine.pacer import Costs, Pacer, Row
from draftgate.engine.policy import Policy
from draftgate.engine.request import Request, Terms
from draftgate.engine.round import Speculator, outcomes
from draftgate.engine.scheduler import Chunk, Plan, Scheduler, Sequence
from draftgate.engine.update import Update
from draftgate.runners.launch import CudaCapture, Direct, Graphed, Launcher
from draftgate.runners.pages import PagePool
from draftgate.runners.protocol import Runner, Want
from draftgate.text.streaming import Vocabulary
from draftgate.verify.block import PivotScorer

MIN_CANCELLABLE_ID = 16  # characters; a shorter id could be guessed by another client

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    """The loaded models."""

    target: Runner
    draft: Runner
    vocabulary: Vocabulary
    pivot_scorer: PivotScorer | None = None
    random_weights: bool = False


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
        self.terms = Terms.of(
            limits, pair.target.capacity.context, pair.vocabulary.size, bool(pair.pivot_scorer)
        )
        self._speculator = Speculator(
            pair.target,
            pair.draft,
            pair.vocabulary.size,
            self.terms.floor,
            pair.pivot_scorer,
        )
        self._scheduler = Scheduler(
            PagePool(pair.target.capacity, options.prefix_reuse),
            PagePool(pair.draft.capacity, options.prefix_reuse),
            options.max_batch_size,
            options.prefill_tokens or (2048 if device.type == "cuda" else 256),
        )
        self._graphs = device.type == "cuda" and pair.target.capturable and not options.eager
        self.launcher = self._new_launcher()
        self._pacer: Pacer | None = None
        self._server_facts: dict[str, Any] = {"min_strict_tokens": self.terms.floor}
        self._server_facts |= options.quantization
        if pair.random_weights:
            self._server_facts["synthetic_acceptance"] = True

        self.failures_in_a_row = 0
        self.batch_sizes: deque[int] = deque(maxlen=4096)  # of recent rounds, for the metrics

        self._lock = threading.Lock()  # guards the next two, which other threads reach
        self._generations: dict[Sequence, Generation] = {}
        self._arrivals: list[Sequence] = []

    def adapt(self, costs: Costs) -> None:
        """From now on, choose k for the requests that leave it open."""
        largest = self.terms.largest_k
        self._pacer = Pacer(costs, largest, padded=isinstance(self.launcher, Graphed))
        self.terms = replace(self.terms, adaptive=True)

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def occupancy(self) -> Occupancy:
        scheduler = self._scheduler
        running = len(scheduler.running)
        waiting = max(0, len(self._generations) - running)
        pools = scheduler.target, scheduler.draft
        use = max(pool.in_use / pool.capacity.pages for pool in pools)
        return Occupancy(running, waiting, scheduler.target.in_use, scheduler.draft.in_use, use)

    def submit(
        self,
        prompt: list[int],
        settings: Mapping[str, Any],
        listener: Listener,
        until_rejection: bool = False,
    ) -> Generation:
        """Raises RequestError, or promises the listener exactly one final update.

        `until_rejection` ends the request at its first rejected draft, and describes that draft.
        """
        return self._enqueue(Request.admit(prompt, settings, self.terms), listener, until_rejection)

    def _enqueue(self, request: Request, listener: Listener, until_rejection: bool) -> Generation:
        generation = Generation(
            request,
            self.pair.vocabulary,
            listener,
            self.terms.policy,
            self._server_facts,
            until_rejection,
        )
        places = self._scheduler.max_batch_size + self.terms.limits.max_queue
        with self._lock:
            if len(self._generations) >= places:
                raise OverloadedError(f"all {places} places are taken; retry later")
            self._generations[generation.sequence] = generation
            self._arrivals.append(generation.sequence)
        return generation

    def cancel(self, request_id: str) -> bool:
        """Returns whether a request had this id."""
        check_cancellable(request_id)
        found = [each for each in self._in_flight() if each.request.settings.id == request_id]
        for generation in found:
            generation.cancel()
        return bool(found)

    def cancel_all(self) -> None:
        for generation in self._in_flight():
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
            self._enqueue(request, ended.append, until_rejection=False)
            while self.busy:
                self.step()
            ended[0].result()
        self.batch_sizes.clear()

    @torch.inference_mode()
    def step(self) -> None:
        self._take_in()
        self._choose_k()
        plan = self._scheduler.plan()
        running = [self._generations[sequence] for sequence in self._scheduler.running]
        for generation in running:
            generation.note_time("first_scheduled_time_ns")
        try:
            self._run(plan)
        except Exception as error:
            # The caches of those who ran are suspect. Those who wait have lost nothing.
            _log.exception("an engine step failed")
            self.failures_in_a_row += 1
            if isinstance(error, torch.OutOfMemoryError):
                self.launcher = self._new_launcher()  # gives back what the graphs hold
            for generation in running:
                if generation.sequence in self._generations:
                    generation.error = GenerationError(f"the engine failed: {error}")
                    self._report(generation)

    def _new_launcher(self) -> Launcher:
        device = self.pair.target.device
        return Graphed(device, CudaCapture(device)) if self._graphs else Direct(device)

    def _take_in(self) -> None:
        """Queue what arrived, and end what was cancelled or is out of time."""
        with self._lock:
            self._scheduler.waiting.extend(self._arrivals)
            self._arrivals.clear()
            generations = list(self._generations.values())
        now = time.monotonic()
        for generation in generations:
            generation.check_interruption(now)
            if generation.ended:
                self._report(generation)

    def _choose_k(self) -> None:
        if self._pacer is None:
            return
        foreseen = {each: self._generations[each].request for each in self._scheduler.foreseen}
        if adaptive := [sequence for sequence, request in foreseen.items() if request.adaptive]:
            k = self._pacer.choose(
                [Row(one.rule.name, None if one.adaptive else one.k) for one in foreseen.values()]
            )
            for sequence in adaptive:
                sequence.max_drafts = k

    def _run(self, plan: Plan) -> None:
        self._fill(self.pair.draft, plan.draft_prefill)
        mixed = self.pair.target.mixes_prefill and plan.round
        if not mixed:
            self._fill(self.pair.target, plan.target_prefill)
        generations = [self._generations[sequence] for sequence in plan.round]
        self._round(generations, plan.target_prefill if mixed else [])

    def _fill(self, runner: Runner, chunks: list[Chunk]) -> None:
        if chunks:
            runner.forward(prefill_batch(chunks, runner.device), Want.NONE)
            self._scheduler.prefilled(chunks)

    def _round(self, generations: list[Generation], chunks: list[Chunk]) -> None:
        """`chunks` are the target's prefill, for the same pass."""
        if not generations:
            return
        began = time.perf_counter()
        bucketed = isinstance(self.launcher, Graphed)
        shape, arrays = round_arrays(generations, self.pair.vocabulary.size, bucketed)
        if bucketed:
            shape = with_extents(shape, arrays, self.pair.target.capacity, self.pair.draft.capacity)
        prefill = prefill_batch(chunks, self.pair.target.device) if chunks else None
        packed = self.launcher(shape, partial(self._speculator.run, shape, prefill=prefill), arrays)
        self._scheduler.prefilled(chunks)
        self.batch_sizes.append(len(generations))
        results = outcomes(shape, packed.cpu().numpy()[: len(generations)])
        self.failures_in_a_row = 0
        if self._pacer:
            rows = [Row(each.request.rule.name, each.sequence.k) for each in generations]
            accepted = [len(outcome.tokens) - 1 for outcome in results]
            self._pacer.observe(rows, accepted, None if chunks else time.perf_counter() - began)
        for generation, outcome in zip(generations, results, strict=True):
            self._scheduler.committed(generation.sequence, generation.commit(outcome))
            self._report(generation)

    def _report(self, generation: Generation) -> None:
        # Its place is freed first, so that a client who hears "done" is never refused for it.
        if generation.ended:
            self._scheduler.remove(generation.sequence)
            with self._lock:
                del self._generations[generation.sequence]
        generation.report()

    def _in_flight(self) -> list[Generation]:
        with self._lock:
            return list(self._generations.values())


def check_cancellable(request_id: str) -> None:
    if len(request_id) < MIN_CANCELLABLE_ID:
        raise RequestError(
            "id", f"must have at least {MIN_CANCELLABLE_ID} characters to cancel a request"
        )
