"""One answer in flight: the single path by which its tokens become text, and by which it ends."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from draftgate.base.errors import DraftgateError, GenerationError, RequestError
from draftgate.engine.chance import stream_key
from draftgate.engine.guard import Guard
from draftgate.engine.log_probs import Rivals, Scored, entry, prompt_entries
from draftgate.engine.request import Request
from draftgate.engine.scheduler import Sequence
from draftgate.engine.update import DraftCounts, FinishReason, Rejection, Summary, Update
from draftgate.text.dialects import UNKNOWN
from draftgate.text.events import Parser, Reporter, opening_of
from draftgate.text.streaming import Detokenizer, PhraseMatcher, Vocabulary
from draftgate.verify.rules.lossless import Lossless
from draftgate.verify.verdict import Origin

Listener = Callable[[Update], None]


class Emitted(NamedTuple):
    token: int
    origin: int
    log_prob: float
    counted: int  # what it takes of the strict window: 1, 0 or DICTATED
    charge: float  # to the ledger
    rivals: Rivals


class Outcome(NamedTuple):
    """One row of a round's verdict, on the host."""

    tokens: list[Emitted]  # the accepted drafts, then one drawn token
    drafted: int
    failed: bool  # the drawn token is void
    rejection: Rejection | None  # the draft at the drawn token's slot, if anyone asked


class Generation:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        listener: Listener,
        server_facts: dict[str, Any],
        until_rejection: bool,
        first: "Generation | None" = None,
    ) -> None:
        """`first` is its request's first answer, if this is another."""
        settings, terms, policy = request.settings, request.terms, request.terms.policy
        self.request = request
        self._others: list[Generation] = []
        if first:
            first._others.append(self)
        self._index = len(first._others) if first else 0
        self.sequence: Sequence = Sequence(
            tokens=list(request.prompt),
            max_length=len(request.prompt) + request.max_tokens,
            largest_k=terms.largest_k,
            needs_draft_bonus=request.rule.needs_draft_bonus,
            salt=f"{terms.key}/{settings.cache_salt}".encode(errors="surrogatepass"),
            scoring=settings.prompt_logprobs,
            leader=first.sequence if first else None,
        )
        self.key = stream_key(settings.seed, request.seed_salt, self._index)
        self.end_ids = vocabulary.eos_ids
        if settings.end_id is not None:
            self.end_ids = frozenset({settings.end_id} - {-1})
        self.until_rejection = until_rejection
        self.rounds = 0
        self.spent = 0.0  # by its rule's ledger
        opening = first.opening if first else opening_of(request.prompt, vocabulary)
        self.opening: str = opening
        dialect = vocabulary.dialect
        markers = policy.rearm_on + settings.rearm_on
        self.guard = Guard(dialect, opening, markers, policy.strict_tool_calls)
        self.cancelled = False  # any thread may set it
        self.finish_reason: FinishReason | None = None
        self.error: DraftgateError | None = None

        self._vocabulary = vocabulary
        self._listener = listener
        self._server_facts = server_facts
        self._detokenizer = Detokenizer(vocabulary, request.prompt)
        self._stops = PhraseMatcher(settings.stop_words)
        self._reporter = None
        has_tools = settings.has_tools or "{" in settings.tools
        if settings.return_events:
            self._reporter = Reporter(Parser(dialect, has_tools, opening))
        # Its calls cannot be found, so any token may be part of one.
        self._unguardable = has_tools and dialect is UNKNOWN and policy.strict_tool_calls
        self._origins: list[int] = []
        self._relaxed_log_probs: list[float] = []
        self._drafts = DraftCounts()
        self._cum_log_prob = 0.0
        self._prompt_scores: list[Scored] = []
        self._rejection: Rejection | None = None
        self._times = {"arrival_time_ns": time.monotonic_ns()}
        self._deadline = time.monotonic() + request.timeout_s
        self._update = self._blank_update()
        self._unsent: list[str] = []  # joined once, since adding to a long string copies it
        if not settings.exclude_input_in_output:
            self._unsent += first._unsent if first else [vocabulary.decode(request.prompt)]
            self._update.echoed_ids = request.prompt
        self._offset = sum(map(len, self._unsent))  # characters so far

    @property
    def generated(self) -> int:
        return len(self._origins)

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def strict(self) -> bool:
        """Its rule has no say in the next round."""
        return self._unguardable or self.guard.in_call or isinstance(self.request.rule, Lossless)

    def cancel(self) -> None:
        """The first answer's cancels them all."""
        for each in (self, *self._others):
            each.cancelled = True

    def note_time(self, event: str) -> None:
        if event not in self._times:
            self._times[event] = time.monotonic_ns()

    def check_interruption(self, now: float) -> None:
        if self.cancelled:
            self.finish_reason = "cancelled"
        elif now > self._deadline:
            self.finish_reason = "timeout"

    def take_prompt_scores(self, start: int, scored: list[Scored]) -> None:
        """For the tokens after `start`. A preemption makes it begin again."""
        self._prompt_scores[start:], prompt = scored, self.request.prompt
        if len(self._prompt_scores) == len(prompt) - 1:
            entries = prompt_entries(self._vocabulary, prompt, self._prompt_scores)
            self._update.entries["prompt_logprobs"], self.sequence.scoring = entries, False
            if not self.request.max_tokens:
                self.finish_reason = "length"

    def commit(self, outcome: Outcome) -> int:
        """Take a round's tokens one at a time, and return how many were taken."""
        self.rounds += 1
        self.note_time("first_token_time_ns")
        accepted, taken, was_strict = len(outcome.tokens) - 1, 0, self.strict
        constraint = self.sequence.constraint
        for emitted in outcome.tokens:
            if outcome.failed and taken == accepted:
                self.error = GenerationError("the target model produced NaN or infinite logits")
                break
            try:
                if constraint:
                    constraint.take(emitted.token)
            except RequestError as error:
                self.error = error
                break
            taken += 1
            rearmed = self._take(emitted)
            # What follows a marker or an opener was verified too leniently, so it is drafted again.
            if self.ended or rearmed or self.strict > was_strict:
                break
        # A block cut short among its accepted drafts says nothing about those that follow.
        if drafter := self.sequence.drafter:
            drafted = outcome.drafted if taken > accepted else taken
            self._drafts.add(drafter.name, drafted, min(taken, accepted))
        if self.until_rejection and taken > accepted and accepted < outcome.drafted:
            self._rejection, self.finish_reason = outcome.rejection, "stop"
        return taken

    def report(self) -> None:
        """Tell the listener what is new: at the end, and after every round of a stream."""
        if not (self.ended or self.request.settings.stream):
            return
        update, self._update = self._update, self._blank_update()
        update.text, self._unsent = "".join(self._unsent), []
        update.cum_log_prob = self._cum_log_prob
        if self.error:
            update.error = self.error
        elif self.finish_reason:
            update.text += self._stops.held
            if self._reporter and update.events is not None:
                update.events += self._reporter.finish(self._stops.held)
            update.summary = self._summary(self.finish_reason)
        self._listener(update)

    def _take(self, emitted: Emitted) -> bool:
        """Returns whether this token re-armed the correction."""
        (token, origin, log_prob, counted, charge, rivals), update = emitted, self._update
        settings = self.request.settings
        self.spent += charge
        self.sequence.tokens.append(token)
        self._origins.append(origin)
        if origin == Origin.RELAXED:
            self._relaxed_log_probs.append(log_prob)
        update.token_ids.append(token)
        if update.log_probs is not None:
            update.log_probs.append(log_prob)
            self._cum_log_prob += log_prob
        if settings.top_logprobs is not None:
            described = entry(self._vocabulary, token, self._offset, Scored(log_prob, rivals))
            update.entries["logprobs"].append(described)

        spelling = self._vocabulary.special.get(token, "")
        if (token in self.end_ids and not settings.ignore_eos) or spelling in settings.stop_words:
            self.finish_reason = "stop"
            return False
        piece = self._detokenizer.push(token)
        self._offset += len(piece)
        text, stopped = self._stops.push(piece)
        self._unsent.append(text)
        if stopped:
            self.finish_reason, self._stops.held = "stop", ""
        elif self.sequence.constraint and self.sequence.constraint.complete:
            self.finish_reason = "stop"
        elif self.generated == self.request.max_tokens:
            self.finish_reason = "length"

        is_marker = token in self._vocabulary.marker_tokens
        if self._reporter and update.events is not None:
            if is_marker:
                self._reporter.mark(spelling, len(self._stops.held))
            update.events += self._reporter.push(text)
        rearmed = self.guard.take(piece, spelling, is_marker, counted)
        if token in self.end_ids or token in self._vocabulary.eos_ids:
            rearmed, self.guard.since_armed = True, 0
        return rearmed

    def _blank_update(self) -> Update:
        asked = self.request.settings
        return Update(
            len(self.request.prompt),
            self._index,
            asked.num_return_sequences,
            entries={} if asked.top_logprobs is None else {"logprobs": []},
            log_probs=[] if asked.return_log_probs else None,
            events=[] if asked.return_events else None,
        )

    def _summary(self, finish_reason: FinishReason) -> Summary:
        self.note_time("last_token_time_ns")
        metrics = self._times | {
            "kv_cache_reused_blocks": self.sequence.reused_pages,
            "kv_cache_alloc_new_blocks": self.sequence.held_pages - self.sequence.reused_pages,
            "kv_cache_alloc_total_blocks": self.sequence.held_pages,
        }
        wanted = self.request.settings.return_perf_metrics
        return Summary(
            finish_reason,
            self.generated,
            self._drafts.total("drafted"),
            self._drafts.total("accepted"),
            self._receipt(),
            metrics if wanted else None,
            self._rejection,
            self._times,
            self._relaxed_log_probs,
        )

    def _receipt(self) -> dict[str, Any]:
        request, settings = self.request, self.request.settings
        receipt = {
            **request.described(),
            "rearm_on": self.guard.rearm_on,
            "dialect": self._vocabulary.dialect.name,
            **self._server_facts,
            **settings.model_dump(include=_APPLIED_AS_SENT),
            **settings.model_dump(include=_SHOWN_IF_SENT, exclude_defaults=True),
            "timeout_s": request.timeout_s,
            "rounds": self.rounds,
            **self._drafts.for_receipt(),
            "cached_tokens": self.sequence.cached_tokens,
            "reasoning_tokens": self.guard.thought_tokens,
            "preemptions": self.sequence.preemptions,
            "relaxed_tokens": len(self._relaxed_log_probs),
        }
        if request.rule.keeps_ledger:
            receipt["budget_spent"] = self.spent
        if self.sequence.constraint:
            receipt["mask_seconds"] = self.sequence.constraint.seconds
        if self._unguardable:
            receipt["served_losslessly"] = True
        if self.guard.parser.thinking:
            receipt["ended_while_thinking"] = True
        if settings.return_token_origins:
            receipt["origins"] = [Origin(origin).name.lower() for origin in self._origins]
            receipt["pieces"] = self._pieces()
        return receipt

    def _pieces(self) -> list[str]:
        """Each token's share of the text, so that a client can show origins without a tokenizer."""
        prompt = self.request.prompt
        detokenizer = Detokenizer(self._vocabulary, prompt)
        return [detokenizer.push(token) for token in self.sequence.tokens[len(prompt) :]]


_APPLIED_AS_SENT = {"seed", "ignore_eos", "end_id"}
_SHOWN_IF_SENT = {"bad_words", "tool_choice", "parallel_tool_calls"}
